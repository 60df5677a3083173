"""Gives each engine the watchers of the trace, and puts together what they saw."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import torch

from zeromatrix.protocol.jobs import TrainingJob
from zeromatrix.protocol.measurements import RankTrace
from zeromatrix.protocol.trace import (
    COMPILED,
    MODULES,
    NO_DROPOUT,
    NUDGED,
    RESEEDED,
    TRACE_FILE,
    TensorInfo,
    TraceHeader,
)

from ..audit.audit import Audit
from ..audit.watcher import Watcher
from . import dropout, randomness, tables
from .calls import CallWatch, PooledCallWatch
from .inputs import InputWatch
from .nudge import Nudge
from .randomness import DrawWatch
from .schedule import ScheduleWatch
from .steps import StepWatch
from .tables import Table


class Recorder:
    """Make it before the workload is loaded."""

    def __init__(self, job: TrainingJob, rank: int) -> None:
        self._job, self._writes = job, rank == 0
        has_calls = not {NUDGED, MODULES}.isdisjoint(job.ways)
        self._follows_calls = has_calls and self._writes
        self._pools_calls = has_calls and job.for_parity and COMPILED not in job.ways
        self.header = TraceHeader([])
        # The loss that the script's framework would log for each step.
        self.logged: list[float] = []
        self._replaced = Table()
        if NO_DROPOUT in job.ways:
            dropout.turn_functional_dropout_off()
        if RESEEDED in job.ways:
            randomness.change_every_seed()

    def watchers(self) -> Iterator[Watcher]:
        yield from (StepWatch(self._job.ways), InputWatch(), DrawWatch())
        if NUDGED in self._job.ways:
            yield Nudge()
        if self._follows_calls:
            yield CallWatch(self._job.root)
        if self._pools_calls:
            yield PooledCallWatch(self._job.root)
        if self._writes:
            yield ScheduleWatch()

    def note_replaced(self, tensor: TensorInfo, marks: torch.Tensor) -> None:
        """`marks` are those of its own value and of the one that it was given."""
        self.header.replaced.append(tensor)
        self._replaced.append(marks)

    def finish(self, audits: list[Audit], folder: Path) -> list[RankTrace]:
        """Rank 0 writes what is the same on all ranks. Each rank gets its own part, for each engine."""
        if self._writes:
            found = {"replaced": self._replaced}
            for number, audit in enumerate(audits):
                found |= {f"{number}/{name}": table for name, table in self._of_engine(audit, number == 0).items()}
            tables.write(folder / TRACE_FILE, json.dumps(asdict(self.header)), found)
        return [
            RankTrace(
                audit.watcher(InputWatch).marks,
                audit.watcher(DrawWatch).marks,
                audit.watcher(PooledCallWatch).pooled() if self._pools_calls else [],
                self.logged if audit is audits[0] else [],
            )
            for audit in audits
        ]

    def _of_engine(self, audit: Audit, leads: bool) -> dict[str, Table]:
        steps = audit.watcher(StepWatch)
        self.header.engines.append(steps.header)
        found = dict(steps.tables)
        planned = self.header.planned_steps if leads else None
        schedule, steps.header.schedule_cut = audit.watcher(ScheduleWatch).played(planned)
        if schedule is not None:
            found["schedule"] = Table.of(schedule)
        if self._follows_calls and (calls := audit.watcher(CallWatch)).calls:
            steps.header.calls, found["calls"] = calls.calls, Table.of(calls.sketches())
        return found
