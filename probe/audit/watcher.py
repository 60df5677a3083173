"""What a watcher is told of one engine. Every rank has the same watchers, so they may call collectives."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from zeromatrix.protocol.checks import Outcome

from ..engines.layout import Layout, Weight
from ..engines.protocol import Arithmetic, Engine
from ..engines.weights import NamedWeights
from .edits import Edit
from .gradients import Gradients
from .masters import Movement
from .module_copies import ModuleCopies


@dataclass
class AuditedStep:
    """One optimizer step. Its tables are on the host, and have a row for each of `layout.optimized`.

    They are the same, up to rounding, whatever the stage and the ranks, but a pipeline's rank has only its own
    layers. Without a layout there are none.
    """

    number: int
    engine: Engine
    # As it was when the step began.
    arithmetic: Arithmetic
    # fp16 skips a step whose gradient has overflowed.
    skipped: bool
    # The mean over micro-steps and ranks, if it was seen.
    loss: float | None = None
    layout: Layout | None = None
    # None where they could not be followed.
    gradients: Gradients | None = None
    # None if the script has left them as the backward passes did.
    edit: Edit | None = None
    # The masters' values at `sample_positions(weight.size)`. The rest of a small weight's row is zeros.
    masters_before: torch.Tensor | None = None
    masters_after: torch.Tensor | None = None
    # Those of the whole model, on all stages of a pipeline: autograd's gradient, the optimizer's, and the update.
    autograd_norm: float = 0.0
    optimizer_norm: float = 0.0
    update_norm: float = 0.0
    # Each weight's optimizer settings for this step.
    settings: list[dict[str, Any]] = field(default_factory=list)

    # The rest is this rank's own.
    movements: list[Movement] = field(default_factory=list)
    copies: ModuleCopies | None = None
    # They were given to the optimizer and have a gradient, but the engine has left them out.
    left_out: list[Weight] = field(default_factory=list)
    # A watcher that judges the step writes here, under its check's name.
    outcomes: dict[str, Outcome] = field(default_factory=dict)


class Watcher:
    """Override what you need. Each method runs without autograd, and should wait for the device only in `step_ends`."""

    def engine_starts(self, weights: NamedWeights) -> None:
        """The module is as the script has built it, and the engine has not yet cast, sharded or broadcast it."""

    def engine_started(self, engine: Engine) -> None:
        """For an engine without an optimizer, as DPO's reference model has, nothing more is told."""

    def forward_starts(self, arguments: dict[Any, Any]) -> None:
        """The arguments by position or keyword. An evaluation is not told, nor a call that Dynamo traces."""

    def graph_built(self, roots: list[torch.Tensor]) -> None:
        """The tensors from which a backward pass starts, also one inside a reentrant checkpoint."""

    def backward_starts(self) -> None: ...

    def backward_ends(self) -> None: ...

    def gradient_made(self) -> None:
        """The backward pass that has just ended has reached this engine's weights."""

    def passes_discarded(self) -> None:
        """The script has thrown away what the step's earlier passes made. The next backward pass follows at once."""

    def optimizer_starts(self) -> None:
        """Under ZeRO this comes several times in a step."""

    def step_ends(self, step: AuditedStep) -> None:
        """Keep only what you need of the step: its tables would count as memory that the training holds."""

    def stop(self) -> None:
        """The training is over. Remove your hooks."""
