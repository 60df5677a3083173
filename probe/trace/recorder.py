"""Gives each engine the watchers of the trace, and puts together what they saw."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import torch

from zeromatrix.protocol.changes import (
    COMPILED,
    MODULES,
    NO_DROPOUT,
    PERTURBED,
    RECORDED,
    RESEEDED,
    ROWS_TRIED,
    UNCOUPLED,
)
from zeromatrix.protocol.jobs import TrainingJob
from zeromatrix.protocol.measurements import PooledCall, RankTrace
from zeromatrix.protocol.trace import TRACE_FILE, TensorInfo, TraceHeader

from ..audit.audit import Audit
from ..audit.watcher import Watcher
from ..engines.mesh import Mesh
from ..tensors import ranks
from . import dropout, pipeline, randomness, tables
from .calls import CallWatch, PooledCallWatch
from .coupling import CouplingWatch
from .epochs import EpochWatch, Loaders
from .feeding import FeedingWatch
from .inputs import InputWatch
from .joined_rows import JoinedRowsWatch
from .perturbation import Perturbation
from .randomness import DrawWatch
from .schedule import ScheduleWatch
from .steps import StepWatch
from .surroundings import SurroundingsWatch
from .tables import Table
from .techniques import TechniqueWatch, note_checkpoints


class Recorder:
    """Make it before the workload is loaded."""

    def __init__(self, job: TrainingJob, rank: int) -> None:
        self._job, self._writes = job, rank == 0
        self._follows_calls = PERTURBED in job.changes or MODULES in job.changes
        self._pools_calls = self._follows_calls and COMPILED not in job.changes
        self.header = TraceHeader([])
        self.loaders = Loaders()
        # The loss that the script's framework would log for each step.
        self.logged: list[float] = []
        self._replaced: list[tuple[TensorInfo, list[list[float]]]] = []
        self._observed: list[list[float]] = []
        note_checkpoints(self.header)
        if NO_DROPOUT in job.changes:
            dropout.turn_functional_dropout_off()
        if RESEEDED in job.changes:
            randomness.change_every_seed()

    def watchers(self) -> Iterator[Watcher]:
        yield StepWatch(self._job.changes, traces_weights=bool(self._job.restart_in))
        yield InputWatch(is_replayed=RECORDED in self._job.changes)
        yield from (DrawWatch(), ScheduleWatch(), EpochWatch(self.loaders), TechniqueWatch(self.header))
        yield from (FeedingWatch(self.loaders), CouplingWatch(uncouples=UNCOUPLED in self._job.changes))
        if ROWS_TRIED in self._job.changes:
            yield JoinedRowsWatch()
        if PERTURBED in self._job.changes:
            yield Perturbation()
        if self._follows_calls:
            yield CallWatch(self._job.root)
        if self._pools_calls:
            yield PooledCallWatch(self._job.root)

    def note_replaced(self, tensor: TensorInfo, marks: torch.Tensor) -> None:
        """`marks` are those of its own value and of the one that it was given."""
        self._replaced.append((tensor, marks.tolist()))

    def note_surroundings(self, watch: SurroundingsWatch) -> None:
        self.header.observations, self._observed = watch.observations, watch.sketches

    def finish(self, audits: list[Audit], folder: Path) -> list[RankTrace]:
        """Every rank calls it. Rank 0 writes what is the same on all, and each gets its own part, for each engine."""
        all_tables = {"replaced": self._all_replaced(audits[0].engine.mesh)}
        if self._observed:
            all_tables["observed"] = Table.of_entries(torch.tensor(self._observed, dtype=torch.float64, device="cpu"))
        for number, audit in enumerate(audits):
            if (mesh := audit.engine.mesh).leads_its_stage:
                header, engine_tables = pipeline.joined(
                    ranks.gathered(self._of_stage(audit, number == 0), mesh.pipeline)
                )
                self.header.engines.append(header)
                all_tables |= {f"{number}/{name}": table for name, table in engine_tables.items()}
        self.header.epoch_ends = audits[0].watcher(EpochWatch).epoch_ends
        self.header.index_marks = audits[0].watcher(EpochWatch).index_marks
        audits[0].watcher(FeedingWatch).describe(self.header.feeding)
        if self._writes:
            tables.write(folder / TRACE_FILE, json.dumps(asdict(self.header)), all_tables)
        return [
            RankTrace(
                audit.watcher(InputWatch).marks,
                audit.watcher(DrawWatch).marks,
                self._pooled(audit) if self._pools_calls else [],
                self.logged if audit is audits[0] else [],
            )
            for audit in audits
        ]

    def _all_replaced(self, mesh: Mesh) -> Table:
        stages = ranks.gathered(self._replaced, mesh.pipeline)
        replaced = {tensor.name: (tensor, marks) for stage in stages for tensor, marks in stage}
        self.header.replaced = [tensor for tensor, _ in replaced.values()]
        return Table.of_entries(
            torch.tensor([marks for _, marks in replaced.values()], dtype=torch.float32, device="cpu")
        )

    def _pooled(self, audit: Audit) -> list[PooledCall]:
        group = audit.engine.mesh.pipeline
        every = [pooled for stage in ranks.gathered(audit.watcher(PooledCallWatch).pooled(), group) for pooled in stage]
        if ranks.count(group) == 1:
            return every
        layers = {} if ranks.rank_in(group) else pipeline.numbered_anew([pooled.call for pooled in every])
        return [PooledCall(call, every[at].sketches) for at, call in layers.items()]

    def _of_stage(self, audit: Audit, leads: bool) -> pipeline.StageTrace:
        steps = audit.watcher(StepWatch)
        stage_tables = dict(steps.tables)
        planned = self.header.planned_steps if leads else None
        schedule, steps.header.schedule_cut = audit.watcher(ScheduleWatch).played(planned)
        steps.header.schedule_stride = audit.watcher(ScheduleWatch).stride
        steps.header.couplings = audit.watcher(CouplingWatch).couplings
        if ROWS_TRIED in self._job.changes:
            steps.header.loss_joins_samples = audit.watcher(JoinedRowsWatch).joins_samples
        if schedule is not None:
            stage_tables["schedule"] = Table.of(schedule)
        if self._follows_calls and (calls := audit.watcher(CallWatch)).calls:
            steps.header.calls, stage_tables["calls"] = calls.calls, Table.of(calls.sketches())
        return pipeline.StageTrace(steps.header, stage_tables)
