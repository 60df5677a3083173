"""The audit of one engine: what each of its optimizer steps was given, and what it did."""

from __future__ import annotations

import importlib
import math
import time
from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch import distributed

from zeromatrix.protocol.checks import Outcome
from zeromatrix.protocol.measurements import Step

from .conditions import ConditionWatch
from .gradients import Gradients, GradientWatch
from .layout import Layout, UnknownLayout, Weight
from .memory import MIB, TensorMemory
from .ranks import MAX, over_ranks
from .views import sample
from .weights import MasterSample, Movement, shard_sample


@dataclass(frozen=True)
class AuditedStep:
    """What a check's `judge_step` is given. It is dropped after the step."""

    number: int
    engine: Any
    layout: Layout
    # fp16 skips a step whose gradient has overflowed.
    skipped: bool
    # None where they could not be followed.
    gradients: Gradients | None
    movements: list[Movement]
    frozen_moved: list[Weight]
    # They were given to the optimizer and have a gradient, but the engine has left them out.
    left_out: list[Weight]


class EngineAudit:
    def __init__(self, engine: Any, given: list[Any], checks: list[str], guarded: Callable[..., Any]) -> None:
        """`given` are the weights that its optimizer was asked to train."""
        self.engine = engine
        self.trajectory: list[Step] = []
        # For each check that judges steps, its outcome at each.
        self.outcomes: dict[str, list[Outcome]] = {}
        # The bytes in tensors after each step that was not skipped.
        self.held: list[int] = []
        self.memory = TensorMemory()
        self.conditions = ConditionWatch(engine, guarded)
        self.judged_steps = 0
        self.losses: list[torch.Tensor] = []
        self.first_bad_loss = ""
        self.layout: Layout | None = None
        self.watch: GradientWatch | None = None
        # Why the layout, or only the gradients, can't be followed.
        self.unknown = self.gradients_unknown = ""
        modules = {name: importlib.import_module(f"..checks.{name}", __package__) for name in checks}
        self._judges = {name: module.judge_step for name, module in modules.items() if hasattr(module, "judge_step")}
        self._movements: dict[int, Movement] = {}
        self._frozen: dict[Weight, torch.Tensor] = {}
        self._given = set(map(id, given))
        self._left_out: list[Weight] = []
        self._resumed = time.perf_counter()
        self._destroyed = False
        try:
            self.layout = Layout(engine)
        except UnknownLayout as reason:
            self.unknown = self.gradients_unknown = str(reason)
            return
        self._samples = [MasterSample(master) for master in self.layout.masters]
        if "gradients" in checks:
            self.watch = GradientWatch(self.layout, guarded)

    def lose_gradients(self, reason: str) -> None:
        self.gradients_unknown = self.gradients_unknown or reason

    def backward_starts(self) -> None:
        self.conditions.backward_starts()
        self.memory.glance()
        if self.layout and not self.trajectory and not self._frozen:  # now that the script has loaded its weights
            self._frozen = {weight: shard_sample(weight) for weight in self.layout.weights if not weight.optimized}
        if getattr(self.engine, "_is_compiled_autograd_enabled", False):
            self.lose_gradients("compiled autograd would trace the probe's hooks")
        elif self.watch:
            self.watch.hook_weights()
            self.watch.listening = True

    def backward_ends(self) -> None:
        self.memory.glance()
        if self.watch:
            self.watch.listening = False
            self.watch.micro_steps += 1

    def step_starts(self) -> None:
        self._scale, self._skips = loss_scale(self.engine), self.engine.skipped_steps
        self._rates = [float(group["lr"]) for group in self.engine.basic_optimizer.param_groups if "lr" in group]
        if self.layout:
            self._movements = {
                id(each.master.tensor): Movement(each, _plain(each.master.settings), each.snapshot())
                for each in self._samples
            }
            self._left_out = [
                weight
                for weight in self.layout.weights
                if not weight.optimized and id(weight.parameter) in self._given and weight.parameter.grad is not None
            ]

    def optimizer_starts(self, optimizer: Any, arguments: dict[str, Any]) -> None:
        # DeepSpeed's CPU Adam may take a factor for the gradient, and torch's fused optimizers a divisor.
        divisor = getattr(optimizer, "grad_scale", None)
        factor = arguments.get("grad_scale", 1.0) / (1.0 if divisor is None else float(divisor))
        for tensor in (tensor for group in optimizer.param_groups for tensor in group["params"]):
            movement = self._movements.get(id(tensor))
            if movement is None or movement.stepped:
                continue
            movement.stepped = True
            if tensor.grad is not None:
                gradient = tensor.grad.to_dense() if tensor.grad.is_sparse else tensor.grad
                movement.gradient = sample(gradient, movement.sample.positions) * factor
                if self.watch:
                    self.watch.used_by(movement.sample.master, gradient, factor)
        self.memory.glance()

    def step_ends(self) -> None:
        """Judges the step and adds it to the trajectory. Every rank must call it."""
        seconds, number = time.perf_counter() - self._resumed, len(self.trajectory) + 1
        skipped = self.engine.skipped_steps > self._skips or loss_scale(self.engine) < self._scale
        figures, judged = self._judge(number, skipped) if self.layout else ({}, any(self._rates))
        self.judged_steps += judged and not skipped
        loss = self._mean_loss()
        if loss is not None and not math.isfinite(loss) and not (skipped and self._scale > 1):
            self.first_bad_loss = self.first_bad_loss or f"the loss is {loss} at step {number}"
        self.conditions.step_ends()
        held, peak = self.memory.end_step()
        if not skipped:
            self.held.append(held)
        figures = {
            name: value
            for name, value in {**figures, "loss": loss, "held_mb": round(held / MIB, 3)}.items()
            if value is not None and math.isfinite(value)
        }
        self.trajectory.append(Step(number, self._rates, round(seconds, 4), round(peak / MIB, 3), **figures))
        self._resumed = time.perf_counter()

    def _mean_loss(self) -> float | None:
        losses, self.losses = self.losses, []
        total, ranks = over_ranks(sum(map(float, losses)), bool(losses))
        return total / ranks if ranks else None

    def _judge(self, number: int, skipped: bool) -> tuple[dict[str, Any], bool]:
        """The step's norms, and whether it showed anything of the stack: a fault, or a gradient that moved weights."""
        assert self.layout is not None
        movements, self._movements = list(self._movements.values()), {}
        for movement in movements:
            movement.after = movement.sample.snapshot()
        if any(not movement.stepped and movement.change.any() for movement in movements) and not skipped:
            self.lose_gradients("the weights moved without a step of a torch optimizer, so its gradient was not seen")
        gradients = self.watch.take(self._scale) if self.watch else None
        if self.watch and not self.watch.hooks_called and gradients is not None and gradients.used.any():
            self.lose_gradients("no gradient came from a backward pass that the probe can see")
        frozen = {weight: shard_sample(weight) for weight in self._frozen}
        moved = [weight for weight, now in frozen.items() if not torch.allclose(now, self._frozen[weight], 0, 0, True)]
        self._frozen = frozen
        followed = None if self.gradients_unknown else gradients
        step = AuditedStep(number, self.engine, self.layout, skipped, followed, movements, moved, self._left_out)
        outcomes = {name: outcome for name, judge in self._judges.items() if (outcome := judge(step))}
        for name, outcome in outcomes.items():
            self.outcomes.setdefault(name, []).append(outcome)

        copies = 1 if self.layout.partitioned else distributed.get_world_size()
        (square,) = over_ranks(sum(float(each.sample.norms(each.change).square().sum()) for each in movements) / copies)
        has_gradient = followed is None or bool(followed.made.any())
        failed = any(outcome.status == "failed" for outcome in outcomes.values())
        (judged,) = over_ranks(failed or (square != 0 and has_gradient), operation=MAX)
        figures = {"update_norm": math.sqrt(square)}
        if followed is not None and not skipped:
            figures |= {"grad_norm": float(followed.made_norms.norm()), "used_norm": float(followed.used_norms.norm())}
        return figures, bool(judged)

    def destroy_engine(self) -> None:
        if not self._destroyed:
            self._destroyed = True
            self.engine.destroy()

    def stop(self) -> None:
        self.conditions.stop()
        if self.watch:
            self.watch.unhook()


def _plain(settings: dict[str, Any]) -> dict[str, Any]:
    """A scheduler may change a rate that is a tensor in place."""
    return {
        key: float(value) if isinstance(value, torch.Tensor) and value.numel() == 1 else value
        for key, value in settings.items()
    }


def loss_scale(engine: Any) -> float:
    wrapper = engine.optimizer
    scaler = getattr(engine, "torch_autocast_z0_gradscaler", None) or getattr(
        wrapper, "torch_autocast_gradscaler", None
    )
    if scaler:
        return float(scaler.get_scale())
    if getattr(wrapper, "custom_loss_scaler", False):
        return float(wrapper.external_loss_scale)
    return float(getattr(getattr(wrapper, "loss_scale_config", wrapper), "cur_scale", 1.0))
