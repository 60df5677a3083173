"""What the probe asks of an engine. Every rank calls each method."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Callable, NamedTuple, Protocol

import torch

from zeromatrix.protocol.jobs import ModuleJob, ScriptJob
from zeromatrix.protocol.stages import Stage

from ..base.patching import Patches
from ..base.split import Split
from .layout import Layout, Weight
from .mesh import Mesh
from .weights import NamedWeights

CLIPPING_FUNCTIONS = ("clip_grad_norm_", "clip_grads_with_norm_", "clip_grad_value_")


class Arithmetic(NamedTuple):
    """How the engine now gets from a loss to the optimizer's gradient."""

    accumulation: int
    loss_scale: float = 1.0
    # The losses that autograd is given in one step add up to the step's loss times this.
    autograd_loss_factor: float = 1.0
    skipped_steps: int = 0
    # The norm to which the engine or the script clips the gradient, or 0.
    clipping: float = 0.0
    # The precision of the coarsest dtype that a gradient passes through.
    eps: float = torch.finfo(torch.float32).eps
    # Why hooks can't be put on the weights, and why the optimizer is meant to get another gradient than autograd's.
    why_no_hooks: str = ""
    why_inexact: str = ""
    # The optimizer is meant to get the mean of the replicas' gradients times one of these.
    gradient_factors: tuple[float, ...] = (1.0,)
    # The script divides its loss by this more than a mean over the replicas would, as its engine adds them up.
    own_division: float = 1.0
    # Where the script clips by another norm than that of this optimizer's gradient: the factor, by a weight's id.
    clip_factors: dict[int, float] | None = None
    # The precision of the norm and the factor of clipping, which torch computes in the gradients' own dtype.
    clipping_eps: float = 0.0
    # The norm that the script's clipping found, as a number or a tensor.
    clipped_norm: Any = None
    # What the script does wrong with its loss scaler. No edit of its own excuses that.
    misuse: str = ""
    # It unscales and clips after the script's last chance to edit the gradients.
    changes_gradients_in_step: bool = False
    # No wrapper averages the ranks' gradients.
    leaves_reducing: bool = False


class Exposed(NamedTuple):
    """A stretch of a weight's gradient, as a script can read and change it."""

    weight: Weight
    start: int
    gradient: torch.Tensor


class Exports(NamedTuple):
    tool: str
    # Each writes the fp32 weights from a checkpoint's folder into another, as `.bin` or `.safetensors` files.
    formats: dict[str, Callable[[str, Path], None]]
    # A remark on the formats that can't be tried here.
    left_out: str
    includes: Callable[[Weight], bool]
    # All ranks gather the module's own weights. If not, one rank reads the masters from a checkpoint.
    is_of_module: bool = False


class Checkpoints(Protocol):
    def why_not(self) -> str: ...

    def counters(self) -> dict[str, Any]:
        """The numbers that a checkpoint must bring back, by a name that a message can use."""

    def save(self, folder: str) -> None: ...

    def new_engine(self) -> Engine:
        """Starts one on the same module, as this one was started."""

    def load(self, folder: str) -> bool:
        """Whether there was a checkpoint."""

    def why_unsaved(self, weight: Weight) -> str:
        """Why this engine leaves the weight out of a checkpoint, if it does."""

    def exports(self, shard_bytes: int) -> Exports | str:
        """The ways to export, or why there are none."""


class StepEvents(Protocol):
    """What an engine tells of its steps. The audit sees autograd and the torch optimizer by itself."""

    def in_backward(self, loss: Any, share: int) -> AbstractContextManager[None]:
        """Stands around the engine's own `backward`. The step's loss is the sum of each `loss / share`."""

    def loss_is(self, loss: torch.Tensor | None) -> None:
        """For an engine that keeps the step's loss itself; None on a rank that has none."""

    def gradients_zeroed(self, *, is_one_of_several: bool) -> None:
        """The script has zeroed them outside a step. `is_one_of_several` says that it has other optimizers too."""

    def step_starts(self) -> None:
        """The gradients are complete, and no weight has moved yet."""

    def optimizer_starts(self, optimizer: Any) -> None:
        """For a step that starts only inside the optimizer's `step`."""

    def step_ends(self) -> None: ...


class Engine(Protocol):
    # The object that a script calls for a forward pass.
    native: Any
    # The outermost module that a forward pass calls.
    entry: torch.nn.Module
    module: torch.nn.Module
    mesh: Mesh
    weights: NamedWeights
    # The torch optimizer inside any wrapper. A frozen model's engine has none.
    optimizer: Any
    checkpoints: Checkpoints
    stage: Stage
    device: torch.device

    @property
    def scheduler(self) -> Any: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def layout(self) -> Layout:
        """Raises UnknownLayout."""

    def arithmetic(self) -> Arithmetic: ...

    def settings(self) -> dict[str, str]:
        """Those that it really uses, as JSON."""

    def advice(self) -> list[str]:
        """What a user should know about it, though it fails no check."""

    def read_master(self, name: str) -> torch.Tensor:
        """The whole of a weight as the optimizer holds it, on the host. Raises UnknownLayout."""

    def write_weight(self, name: str, value: torch.Tensor) -> None:
        """Sets the whole of a weight, in the module and in its master. Raises UnknownLayout."""

    def tell(self, events: StepEvents, patches: Patches) -> None: ...

    def exposed_gradients(self, *, gathers: bool = False) -> list[Exposed] | None:
        """None if it keeps them out of the script's reach, unless it `gathers` them as a script can have it do."""

    def note_clipping(self, arguments: dict[str, Any], result: Any) -> None:
        """The script has called one of CLIPPING_FUNCTIONS."""

    def compile(self, backend: str) -> None: ...

    def destroy(self) -> None: ...


class DrivenEngine(Engine, Protocol):
    """One that the probe has started, and trains with."""

    def backward(self, loss: torch.Tensor) -> None: ...

    def step(self) -> None:
        """Ends a micro-step."""


class Listener(Protocol):
    def guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For the probe's own code where the workload calls it."""

    def engine_starts(self, weights: NamedWeights) -> Callable[[Engine], None]:
        """Gives what is to be called once the engine is built."""

    def watch_editor(self, owner: Any, name: str) -> None:
        """Names a function with which a script can edit gradients that the engine keeps out of its reach."""


class Overrides(NamedTuple):
    """Replaces a job's optimizer, and turns off its scheduler and clipping."""

    optimizer: Callable[[list[torch.nn.Parameter]], Any]
    accumulation: int
    fp16_loss_scale: float


class Adapter(Protocol):
    """A library of engines. Its module imports neither torch nor the library before `import_library`."""

    # The library's name in messages, and its column of the results.
    label: str
    column: str

    def import_library(self) -> Any: ...

    def write_report(self) -> None:
        """Prints the library's own account of the environment."""

    def device_type(self) -> str:
        """The kind of device that the library has picked."""

    def prepare(self, ranks: int, remark: Callable[[str], None]) -> None:
        """Works around what the library does otherwise on this machine, and says so."""

    def start_ranks(self) -> None: ...

    def counts_saves(self, has_saved: Callable[[], None]) -> None:
        """Calls it whenever a script has saved a checkpoint by this library's means."""

    def observe(self, listener: Listener, patches: Patches) -> None:
        """Tells of each engine that starts from now on."""

    def keep_engines(self, is_needed: Callable[[Any], bool], patches: Patches) -> None:
        """Keeps a script from destroying those of its native engines that are still needed."""

    def vary(self, job: ScriptJob, split: Split, patches: Patches, note: Callable[[str, str], None]) -> None:
        """Gives the engines that a script starts the job's stage and other changes."""

    def steer_building(self, may_shard: Callable[[], bool], dtype: torch.dtype) -> None:
        """A workload's code may ask for its model to be sharded as it is built. That is done only if `may_shard`."""

    def compute_dtypes(self, engine: Engine) -> dict[str, torch.dtype]:
        """The dtype in which a module's forward pass uses each weight."""

    def weights_of(self, module: torch.nn.Module) -> NamedWeights: ...

    def start(self, job: ModuleJob, module: torch.nn.Module, overrides: Overrides | None = None) -> DrivenEngine: ...
