"""Tells of the steps of torch's optimizers, with a closure or a `GradScaler` too."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch._dynamo
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ...base.patching import Patches
from ...base.untraced import always_run, untraced
from ..protocol import StepEvents
from .clipping import Clipping

GradScaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler


@dataclass
class Progress:
    """Of one optimizer."""

    clipping: Clipping
    events: StepEvents | None = None
    steps: int = 0
    skipped: int = 0
    # It calls its closure several times in a step, as L-BFGS does.
    evaluates_again: bool = False
    # It is stepped with gradients that the scaler has not unscaled.
    passes_scaler_by: bool = False


class Stepping:
    """Its hooks are global, as a framework may step through a reference that it took before the engine was seen."""

    def __init__(self, patches: Patches) -> None:
        self.progress: dict[int, Progress] = {}
        self.scaler: Any = None
        self.autocast_dtype: torch.dtype | None = None
        self._depth = 0
        self._running: Progress | None = None
        patches.on_undo(register_optimizer_step_pre_hook(torch._dynamo.disable(self._before)).remove)
        patches.on_undo(register_optimizer_step_post_hook(torch._dynamo.disable(self._after)).remove)
        patches.wrap(GradScaler, "scale", self._scaling)
        patches.wrap(GradScaler, "step", always_run(self._scaled_step))
        patches.wrap(torch.autocast, "__enter__", untraced(self._autocasting))
        patches.wrap(torch.optim.Optimizer, "zero_grad", untraced(self._zeroing))
        patches.wrap(torch.nn.Module, "zero_grad", untraced(self._zeroing))
        self._optimizers: list[Any] = []

    def add(self, optimizer: Any) -> Progress:
        self._optimizers.append(optimizer)
        return self.progress.setdefault(id(optimizer), Progress(Clipping(optimizer)))

    def _scaling(self, scale: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Dynamo can trace this without a break."""
        if scaler.is_enabled():
            self.scaler = scaler
        return scale(scaler, *args, **kwargs)

    def _autocasting(self, enter: Any, context: Any) -> Any:
        if getattr(context, "_enabled", False) and torch.is_grad_enabled():
            self.autocast_dtype = self.autocast_dtype or context.fast_dtype
        return enter(context)

    def _zeroing(self, zero: Any, owner: Any, /, *args: Any, **kwargs: Any) -> None:
        zero(owner, *args, **kwargs)
        for optimizer in () if self._running else self._optimizers:
            progress = self.progress[id(optimizer)]
            if progress.events and _covers(owner, optimizer):
                progress.clipping.forget()
                progress.events.gradients_zeroed(is_one_of_several=len(self._optimizers) > 1)

    def remaining_scale(self, optimizer: Any) -> float:
        """The loss scale, until the scaler has taken it out of this optimizer's gradients."""
        if self.scaler is None:
            return 1.0
        is_unscaled = any(
            state["stage"].name != "READY"
            for key, state in self.scaler._per_optimizer_states.items()
            if key == id(optimizer) or key not in self.progress  # a framework unscales through its wrapper
        )
        return 1.0 if is_unscaled else float(self.scaler.get_scale())

    def _before(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._depth += 1  # a subclass or a wrapper steps another inside
        if self._depth > 1:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._begin(optimizer)
            return None

        def evaluating() -> Any:
            """Lightning runs its whole forward and backward pass in here."""
            if self._running:
                self._running.evaluates_again = True
                return closure()
            loss = closure()
            self._begin(optimizer)
            return loss

        return (
            ((args[0], evaluating, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": evaluating})
        )

    def _begin(self, optimizer: Any, is_skipped: bool = False) -> None:
        progress = self.progress.get(id(optimizer))
        if progress is None or progress.events is None:
            return
        self._running = progress
        is_fused = getattr(optimizer, "grad_scale", None) is not None
        progress.passes_scaler_by = not (is_skipped or is_fused) and self.remaining_scale(optimizer) > 1
        progress.events.step_starts()
        # A fused optimizer is called after an overflow too, and then does nothing.
        if is_skipped or bool(getattr(optimizer, "found_inf", False)):
            progress.skipped += 1
        else:
            progress.events.optimizer_starts(optimizer)

    def _after(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._depth -= 1
        if not self._depth:
            self._end()

    def _end(self) -> None:
        progress, self._running = self._running, None
        if progress and progress.events:
            progress.steps += 1
            progress.clipping.forget()
            progress.events.step_ends()

    def _scaled_step(self, step: Any, scaler: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        progress = self.progress.get(id(optimizer))
        before = progress and progress.steps
        result = step(scaler, optimizer, *args, **kwargs)
        if progress and progress.steps == before:
            self._begin(optimizer, is_skipped=True)
            self._end()
        return result


def pin_loss_scale(scale: float, patches: Patches) -> None:
    def starting(start: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> None:
        start(scaler, *args, **kwargs)
        scaler._init_scale, scaler._growth_interval = float(scale), 1 << 30

    patches.wrap(GradScaler, "__init__", starting)


def _covers(owner: Any, optimizer: Any) -> bool:
    if not isinstance(owner, torch.nn.Module):
        return owner is optimizer
    zeroed = set(map(id, owner.parameters()))
    return all(id(each) in zeroed for group in optimizer.param_groups for each in group["params"])
