"""An optimizer and its model behind the protocol, under DDP, under FSDP2, or with no wrapper."""

from __future__ import annotations

import functools
import json
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from zeromatrix.protocol.stages import DDP, FSDP2, Stage

from ... import device
from ...base.patching import Patches
from ...tensors import ranks
from ...tensors.views import is_quantized
from ..layout import HasLayout, Layout, UnknownLayout
from ..mesh import Mesh
from ..protocol import Arithmetic, Checkpoints, Exposed, StepEvents
from ..twins import scheduler_for, unused_twin
from ..weights import NamedWeights
from . import gloo
from .checkpoints import TorchCheckpoints
from .layout import layout_of
from .stepping import Stepping
from .weights import TorchWeights, fsdp_groups

DDP_SETTINGS = ("find_unused_parameters", "static_graph", "gradient_as_bucket_view", "broadcast_buffers")
COMPRESSING_HOOKS = {"bf16_compress": torch.bfloat16, "fp16_compress": torch.float16}


class TorchEngine(HasLayout):
    """A script drives it itself. `starting.ModuleEngine` is one that the probe can drive."""

    scheduler: Any = None
    _meets_gloos_fault = False

    def __init__(
        self,
        entry: torch.nn.Module,
        module: torch.nn.Module,
        optimizer: Any,
        wrappers: Sequence[torch.nn.Module] = (),
        others: Collection[int] = (),
        unknown: str = "",
    ) -> None:
        """`others` are the ids of the weights that another optimizer trains, and `unknown` what rules a layout out."""
        self.native: Any = entry
        self.entry, self.module, self.optimizer = entry, module, optimizer
        self._wrappers, self._others, self._unknown = list(wrappers), others, unknown
        self._fsdp = fsdp_groups(module)
        self._policies = [weight.mp_policy for group in self._fsdp for weight in group.fsdp_params]
        self._ddp = [each for each in (*wrappers, *module.modules()) if isinstance(each, DistributedDataParallel)]
        is_fsdp1 = any(type(each).__name__ == "FullyShardedDataParallel" for each in wrappers)
        self.stage: Stage = FSDP2 if self._fsdp or is_fsdp1 else DDP
        self.mesh = Mesh(ranks.world())
        self.weights: NamedWeights = TorchWeights(module)
        self.checkpoints: Checkpoints = TorchCheckpoints(self)
        first = optimizer.param_groups[0]["params"] or list(module.parameters())
        placed = self._fsdp or first
        self.device = placed[0].device if placed else device.current()
        self._unused_optimizer = unused_twin(optimizer)
        self._stepping: Stepping | None = None

    def follow(self, stepping: Stepping) -> None:
        self._stepping, self._progress = stepping, stepping.add(self.optimizer)

    def started_anew(self) -> TorchEngine:
        """On the same model, with an optimizer that has no state."""
        engine = TorchEngine(self.entry, self.module, unused_twin(self._unused_optimizer), self._wrappers, self._others)
        engine.scheduler = scheduler_for(self.scheduler, engine.optimizer)
        return engine

    @functools.cached_property
    def _dtypes(self) -> list[torch.dtype]:
        """Those in which the trained weights are kept and used."""
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        own = [weight.dtype for weight in weights if not is_quantized(weight)] or [torch.float32]
        return [*filter(None, (policy.param_dtype for policy in self._policies)), *dict.fromkeys(own)]

    @property
    def dtype(self) -> torch.dtype:
        return (self._stepping and self._stepping.autocast_dtype) or self._dtypes[0]

    def _find_layout(self) -> Layout:
        if self._unknown:
            raise UnknownLayout(f"zeromatrix can't follow the weights of {self._unknown}")
        layout = layout_of(self.module, self.optimizer, self._wrappers, self._others)
        asks_for_means = not all(getattr(group, "force_sum_reduction_for_comms", False) for group in self._fsdp)
        self._meets_gloos_fault = asks_for_means and gloo.adds_for_a_mean()
        return layout

    def arithmetic(self) -> Arithmetic:
        assert self._stepping is not None
        scaler, progress = self._stepping.scaler, self._progress
        scale = float(scaler.get_scale()) if scaler else 1.0
        hooks = " ".join(
            getattr(hook, "__qualname__", "") for each in self._ddp for hook, _ in getattr(each, "_comm_hooks", ())
        )
        dtypes = {self.dtype, *self._dtypes, *(policy.reduce_dtype for policy in self._policies)}
        dtypes |= {dtype for name, dtype in COMPRESSING_HOOKS.items() if name in hooks}
        inexact = {
            "PowerSGD approximates the gradients on purpose": "powerSGD" in hooks,
            "the optimizer evaluates the model several times in a step": progress.evaluates_again,
        }
        misuses = {
            "the script clips the gradients before `scaler.unscale_`": progress.clipping.is_too_early,
            "the script steps without `scaler.step`": progress.passes_scaler_by,
            f"{gloo.FAULT}; a job on GPUs doesn't use gloo": self._meets_gloos_fault,
        }
        # A script may have FSDP2 add the ranks' gradients up, and divide its loss itself.
        divisors = {getattr(group, "gradient_divide_factor", None) for group in self._fsdp}
        divisor = divisors.pop() if len(divisors) == 1 else None
        factor = ranks.count(ranks.world()) / divisor if divisor else 1.0
        return Arithmetic(
            1,
            scale,
            scale / factor,
            progress.skipped,
            progress.clipping.most,
            max(torch.finfo(dtype).eps for dtype in dtypes - {None}),
            why_inexact=next((why for why, holds in inexact.items() if holds), ""),
            gradient_factors=(factor,),
            own_division=factor,
            clip_factors=progress.clipping.factors(),
            clipping_eps=progress.clipping.eps,
            clipped_norm=progress.clipping.norm,
            misuse=next((what for what, holds in misuses.items() if holds), ""),
            leaves_reducing=not (self._ddp or self._fsdp),
        )

    def settings(self) -> dict[str, str]:
        found: dict[str, Any] = {"the optimizer": type(self.optimizer).__name__}
        found |= {f"DDP's {name}": getattr(each, name, None) for each in self._ddp[:1] for name in DDP_SETTINGS}
        for policy in self._policies[:1]:
            found |= {f"FSDP2's {name}": str(getattr(policy, name)) for name in ("param_dtype", "reduce_dtype")}
        return {name: json.dumps(value) for name, value in found.items()}

    def advice(self) -> list[str]:
        return []

    def read_master(self, name: str) -> torch.Tensor:
        return self.weights.read(name)

    def write_weight(self, name: str, value: torch.Tensor) -> None:
        self.weights.write(name, value)

    def tell(self, events: StepEvents, patches: Patches) -> None:
        self._progress.events = events

    def exposed_gradients(self, *, gathers: bool = False) -> list[Exposed] | None:
        gradients = [(master.pieces[0], master.gradient) for master in self.layout().masters]
        return [Exposed(piece.weight, piece.start, gradient) for piece, gradient in gradients if gradient is not None]

    def note_clipping(self, arguments: dict[str, Any], result: Any) -> None:
        assert self._stepping is not None
        self._progress.clipping.note(arguments, result, self._stepping.remaining_scale(self.optimizer))

    def compile(self, backend: str) -> None:
        """The module's hooks stay outside, as FSDP2's can't be traced."""
        self.module.forward = torch.compile(self.module.forward, backend=backend)

    def destroy(self) -> None:
        self.optimizer.zero_grad()
