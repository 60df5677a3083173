"""The audit of one engine: what each of its optimizer steps was given, and what it did.

During a step it only starts small operations on the device. At the end it fetches all their results at once.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterable
from typing import Any, Callable, TypeVar

import torch

from zeromatrix.protocol.checks import Outcome
from zeromatrix.protocol.measurements import RankStep

from .. import device
from ..engines.entry import before_forward
from ..engines.layout import Layout, UnknownLayout
from ..engines.protocol import Engine
from ..tensors import ranks
from ..tensors.views import SAMPLE_SIZE, to_host
from .edits import DELIVERED, EDITED, EditRecorder
from .gradients import GradientRecorder, row_norms
from .joining import Joining
from .masters import MasterRecorder
from .memory import MIB, MemoryWatch
from .module_copies import ModuleRecorder
from .watcher import AuditedStep, Watcher
from .zeroing import Purpose, Zeroing

SomeWatcher = TypeVar("SomeWatcher", bound=Watcher)


class Audit:
    """It writes each step to its watchers. An `Observer` tells it what the engine, autograd and the optimizer do."""

    def __init__(self, engine: Engine, watchers: Iterable[Watcher], guarded: Callable[..., Any]) -> None:
        self.engine = engine
        self.trajectory: list[RankStep] = []
        # For each check that judges steps, its outcome at each.
        self.outcomes: dict[str, list[Outcome]] = {}
        # The bytes in tensors after each step that was not skipped.
        self.held: list[int] = []
        # Whether the script was let go on into its next epoch, to see if that frees them.
        self.has_gone_on = False
        self.memory = MemoryWatch()
        # Whether a step has shown anything of the stack: a fault, or a gradient that moved weights.
        self.has_judged = False
        self.first_bad_loss = ""
        self.layout: Layout | None = None
        self.gradients: GradientRecorder | None = None
        # Why the layout, or only the gradients, can't be followed.
        self.unknown = self.gradients_unknown = ""
        self._zeroing, self._is_clipped = Zeroing(engine), False
        self._watchers = [*watchers, self.memory]
        self._losses: list[torch.Tensor] = []
        self._unhook = before_forward(engine.entry, guarded(self._forward_starts))
        try:
            self.layout = layout = engine.layout()
        except UnknownLayout as reason:
            self.unknown = self.gradients_unknown = str(reason)
        else:
            self.gradients = GradientRecorder(layout, engine.arithmetic().eps, guarded)
            self._masters, self._module = MasterRecorder(layout), ModuleRecorder(layout)
            self._joining, self._edits = Joining(layout), EditRecorder(layout)
            sizes = torch.tensor([weight.size for weight in layout.optimized], dtype=torch.float64, device="cpu")
            self._coordinates_for_each_sample = (sizes / SAMPLE_SIZE).clamp(min=1)
        self._resumed = time.perf_counter()

    def watcher(self, kind: type[SomeWatcher]) -> SomeWatcher:
        return next(watcher for watcher in self._watchers if isinstance(watcher, kind))

    def lose_gradients(self, reason: str) -> None:
        self.gradients_unknown = self.gradients_unknown or reason

    def add_loss(self, loss: Any, divisor: float) -> None:
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            self._losses.append(loss.detach().float().reshape(()) / divisor)

    def replace_losses(self, loss: torch.Tensor | None) -> None:
        self._losses = []
        self.add_loss(loss, 1)

    def gradients_zeroed(self, *, is_one_of_several: bool) -> None:
        self._is_clipped = False
        self._zeroing.zeroed(is_one_of_several=is_one_of_several)

    def gradients_clipped(self, parameters: Iterable[torch.Tensor]) -> None:
        own = (one for one in parameters if self.layout and self.layout.weight_of(one))
        self._is_clipped |= any(parameter.grad is not None for parameter in own)

    def gradient_made(self) -> None:
        if self._is_clipped:
            self.lose_gradients("the script changes the gradients itself between the micro-batches of a step")
        self._zeroing.pass_ended()
        for watcher in self._watchers:
            watcher.gradient_made()

    def gradients_delivered(self) -> None:
        """After each backward pass, as any may be the step's last."""
        if self.gradients:
            self._edits.read(DELIVERED, self.engine.exposed_gradients())

    def edit_starts(self) -> None:
        if self.gradients and not self._edits.has_delivered:
            self._edits.read(DELIVERED, self.engine.exposed_gradients(gathers=True))

    def _discard(self, *, were_used: bool) -> None:
        self._losses = []
        if self.gradients:
            self.gradients.discard()
        for watcher in () if were_used else self._watchers:
            watcher.passes_discarded()

    def _forward_starts(self, arguments: dict[Any, Any]) -> None:
        for watcher in self._watchers:
            watcher.forward_starts(arguments)

    def graph_built(self, roots: list[torch.Tensor]) -> None:
        for watcher in self._watchers:
            watcher.graph_built(roots)

    def backward_starts(self) -> None:
        if purpose := self._zeroing.take():
            self._discard(were_used=purpose is Purpose.USED)
        for watcher in self._watchers:
            watcher.backward_starts()
        if self.gradients:
            if reason := self.engine.arithmetic().why_no_hooks:
                self.lose_gradients(reason)
            else:
                self.gradients.backward_starts()

    def backward_ends(self) -> None:
        for watcher in self._watchers:
            watcher.backward_ends()
        if self.gradients:
            self.gradients.backward_ends()

    def step_starts(self) -> None:
        self._arithmetic = self.engine.arithmetic()
        self._rates = [float(group["lr"]) for group in self.engine.optimizer.param_groups if "lr" in group]
        self._is_clipped = False
        self._zeroing.step_starts()
        if self.layout:
            self._masters.step_starts()
            self._module.step_starts()
            if self._arithmetic.changes_gradients_in_step and self._edits.has_delivered:
                self._edits.read(EDITED, self.engine.exposed_gradients())
            self._left_out = [
                weight
                for weight in self.layout.weights
                if weight.given and not weight.optimized and weight.parameter.grad is not None
            ]

    def optimizer_starts(self, optimizer: Any, arguments: dict[str, Any]) -> None:
        if self.gradients:
            # DeepSpeed's CPU Adam may take a factor for the gradient, and torch's fused optimizers a divisor.
            divisor = getattr(optimizer, "grad_scale", None)
            factor = arguments.get("grad_scale", 1.0) / (1.0 if divisor is None else float(divisor))
            self.gradients.optimizer_gets(self._masters.optimizer_starts(optimizer, factor), factor)
        for watcher in self._watchers:
            watcher.optimizer_starts()

    def step_ends(self) -> None:
        """Tells the watchers of the step, and adds it to the trajectory. Every rank must call it."""
        seconds, number = time.perf_counter() - self._resumed, len(self.trajectory) + 1
        before, now = self._arithmetic, self.engine.arithmetic()
        skipped = now.skipped_steps > before.skipped_steps or now.loss_scale < before.loss_scale
        figures = self._tell(AuditedStep(number, self.engine, before, skipped))
        held, peak = self.memory.end_step()
        if not skipped:
            self.held.append(held)
        figures["held_mb"] = round(held / MIB, 3)
        known = {name: value for name, value in figures.items() if value is not None and math.isfinite(value)}
        self.trajectory.append(RankStep(number, self._rates, round(seconds, 4), round(peak / MIB, 3), **known))
        self._resumed = time.perf_counter()

    def _tell(self, step: AuditedStep) -> dict[str, float | None]:
        """Gives the step's figures for the trajectory."""
        losses = {"sum and count": self._summed_losses()}
        if self.gradients:
            recorders = (self.gradients, self._masters, self._module, self._edits)
            to_host(losses, *(table for recorder in recorders for table in recorder.step_ends()))
            self._fill_in(step)
        total, count = losses["sum and count"].tolist()
        loss = step.loss = total / count if count else None
        if loss is not None and not math.isfinite(loss) and not (step.skipped and step.arithmetic.loss_scale > 1):
            self.first_bad_loss = self.first_bad_loss or f"the loss is {loss} at step {step.number}"
        for watcher in self._watchers:
            watcher.step_ends(step)
        for name, outcome in step.outcomes.items():
            self.outcomes.setdefault(name, []).append(outcome)
        if not self.has_judged and not step.skipped:
            self.has_judged = self._shows_anything(step)
        return {"loss": loss, **self._norms(step)}

    def _summed_losses(self) -> torch.Tensor:
        """The sum over the ranks that have a loss, and their number."""
        losses, self._losses = self._losses, []
        summed = torch.zeros(2, dtype=torch.float32, device=device.current())
        if losses:
            summed[:1].add_(torch.stack(losses).sum().to(summed.device))
            summed[1:].fill_(1)
        ranks.reduce(summed, ranks.world())
        return summed

    def _fill_in(self, step: AuditedStep) -> None:
        assert self.gradients is not None
        step.layout, step.left_out, step.copies = self.layout, self._left_out, self._module.copies()
        step.settings = self._masters.weight_settings()
        step.movements, *masters = self._masters.movements()
        *folds, before, after = self._joining.tables([*self.gradients.own_tables(), *masters])
        step.masters_before, step.masters_after = before, after
        gradients = self.gradients.gradients(folds, step.arithmetic.loss_scale)
        updates = row_norms(after - before) * self._coordinates_for_each_sample.sqrt()
        step.autograd_norm, step.optimizer_norm, step.update_norm = self._joining.norms(
            gradients.autograd_norms, gradients.optimizer_norms, updates
        )
        if any(not movement.stepped and movement.change.any() for movement in step.movements) and not step.skipped:
            self.lose_gradients("the weights moved without a step of a torch optimizer, so its gradient was not seen")
        unseen = not self.gradients.hooks_called and not gradients.uncancelled_norms.any()  # on any rank
        if unseen and gradients.optimizer_norms.any():
            self.lose_gradients("no gradient came from a backward pass that zeromatrix can see")
        step.gradients = None if self.gradients_unknown else gradients
        step.edit = self._edits.edit(gradients, step.arithmetic)

    def _shows_anything(self, step: AuditedStep) -> bool:
        if step.layout is None:
            return any(self._rates)
        moved = any(movement.change.any() for movement in step.movements)
        has_gradient = step.gradients is None or bool(step.gradients.autograd_fold_norms.any())
        failed = any(outcome.status == "failed" for outcome in step.outcomes.values())
        return bool(ranks.over_ranks(failed or (moved and has_gradient), operation=ranks.MAX)[0])

    def _norms(self, step: AuditedStep) -> dict[str, float]:
        if step.layout is None:
            return {}
        norms = {"update_norm": step.update_norm}
        if step.gradients is not None and not step.skipped:
            norms |= {"grad_norm": step.autograd_norm, "used_norm": step.optimizer_norm}
        return norms

    def stop(self) -> None:
        self._unhook()
        for watcher in self._watchers:
            watcher.stop()
        if self.gradients:
            self.gradients.stop()
