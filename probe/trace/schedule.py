"""Plays a copy of the learning rate's scheduler to its end."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import lr_scheduler

from ..audit.watcher import AuditedStep, Watcher
from ..base.objects import live_objects
from ..engines.protocol import Engine
from ..engines.twins import scheduler_for, unused_twin

LAST_STEP = 100_000
MOST_SECONDS = 10
# Beyond this many rates in all, only evenly spaced steps are kept.
MOST_RATES = 200_000


def _position(scheduler: Any) -> int | None:
    inner = getattr(scheduler, "_schedulers", [None])[0]
    found = (
        getattr(each, name, None) for each in (scheduler, inner) for name in ("last_epoch", "last_batch_iteration")
    )
    return next((value for value in found if isinstance(value, int)), None)


def _scripts_own(optimizer: Any) -> Any:
    """Trainer, and many a script, steps a scheduler that the engine doesn't know of."""
    groups = set(map(id, optimizer.param_groups))
    found = [
        each
        for each in live_objects(lambda kind: issubclass(kind, lr_scheduler.LRScheduler))
        if groups & set(map(id, getattr(getattr(each, "optimizer", None), "param_groups", ())))
    ]
    inner = {id(part) for each in found for part in getattr(each, "_schedulers", ())}
    outer = [each for each in found if id(each) not in inner]
    return max(outer, key=lambda each: _position(each) or 0, default=None)


class ScheduleWatch(Watcher):
    def __init__(self) -> None:
        self._scheduler: Any = None
        # Where the scheduler stood as each step's rate was used.
        self._positions: list[int | None] = []
        self._running: int | None = None
        self._searched = False

    def engine_started(self, engine: Engine) -> None:
        self._engine = engine

    def optimizer_starts(self) -> None:
        if not self._searched:
            self._searched = True
            own = self._engine.scheduler
            self._scheduler = own if hasattr(own, "optimizer") else _scripts_own(self._engine.optimizer)
        self._running = _position(self._scheduler)

    def step_ends(self, step: AuditedStep) -> None:
        self._positions.append(self._running)
        self._running = None

    @property
    def stride(self) -> int:
        """Under accelerate a scheduler is stepped once for each rank."""
        known = [each for each in self._positions if each is not None]
        return known[-1] - known[-2] if len(known) > 1 else 0

    def played(self, planned_steps: int | None) -> tuple[torch.Tensor | None, str]:
        """A row for each coming step, with its number and every group's rate; and why they stop short, if they do."""
        scheduler, taken = self._scheduler, len(self._positions)
        known = [each for each in self._positions if each is not None]
        if scheduler is None:
            return None, "no scheduler was found, so a rate that the script sets itself is known only for those steps"
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau) or not known:
            return None, f"zeromatrix can't simulate the later steps of a {type(scheduler).__name__}"
        stride = max(1, self.stride)
        own_end = getattr(scheduler, "total_num_steps", None) or getattr(scheduler, "total_steps", None)
        last = planned_steps or (own_end // stride if isinstance(own_end, int) else LAST_STEP)
        steps = range(taken + 1, last + 1)
        steps = steps[:: max(1, -(-len(steps) * len(self._engine.optimizer.param_groups) // MOST_RATES))]
        rates = self._rates_at(known[-1] + (step - taken) * stride for step in steps)
        rows, cut, deadline = [], "", time.monotonic() + MOST_SECONDS
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                for step, own in zip(steps, rates):
                    rows.append([step, *own])
                    if time.monotonic() > deadline:
                        cut = f"simulating the scheduler took over {MOST_SECONDS} s"
                        break
        except Exception as error:  # past its end, a script's own rule need not work
            cut = f"the scheduler then raises {type(error).__name__}"
        return torch.tensor(rows, dtype=torch.float64, device="cpu") if rows else None, cut

    def _rates_at(self, positions: Iterator[int]) -> Iterator[list[float]]:
        scheduler = self._scheduler
        if type(scheduler) is lr_scheduler.LambdaLR:  # ten times as fast as stepping it
            rules = [(float(base), rule) for base, rule in zip(scheduler.base_lrs, scheduler.lr_lambdas)]
            yield from ([base * float(rule(position)) for base, rule in rules] for position in positions)
            return
        optimizer = unused_twin(self._engine.optimizer)
        for group in optimizer.param_groups:
            group["lr"] = float(group["lr"])
        twin, reached = scheduler_for(scheduler, optimizer), _position(scheduler) or 0
        for position in positions:
            for _ in range(reached, position):
                twin.step()
            reached = max(reached, position)
            yield [float(group["lr"]) for group in optimizer.param_groups]
