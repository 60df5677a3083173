"""The parity suite: a row for each workload and stage, which is that cell's run with an item for each axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zeromatrix.axes.table import AXES
from zeromatrix.base.text import one_line
from zeromatrix.kinds.checks import WORST_FIRST, why_unaudited
from zeromatrix.kinds.module import ModuleTask
from zeromatrix.kinds.runnable import RunnableTask
from zeromatrix.kinds.script import ScriptTask
from zeromatrix.kinds.suite import Suite
from zeromatrix.kinds.training import TrainingTask
from zeromatrix.matrix import schema
from zeromatrix.matrix.load import Matrix
from zeromatrix.matrix.schema import KnownFailure
from zeromatrix.model.records import PARITY, Item, Result, Row
from zeromatrix.tasks.sources import Contents
from zeromatrix.tasks.stack import Stack, merged
from zeromatrix.tasks.task import PresentInput, Session

if TYPE_CHECKING:
    from zeromatrix.probing.rig import Rig

# Raise it when the axes change so that store/older.py can't judge a stored row anew.
VERSION = 2
LATER_STEPS = "later-steps"
# How a definition says "every axis". It stays as it is, so that a new axis puts no stored row out of date.
ALL_AXES_AS_STORED = ["stage", "accumulation", "ranks", "restart", "compile", "device"]


def axes_of(workload: schema.Workload | None, stack: Stack) -> list[str] | None:
    """None where matrix.yaml doesn't say."""
    return merged(schema.RunSettings, [workload, *stack.levels]).parity


@dataclass(frozen=True)
class ParityTask(Suite):
    kind, noun = PARITY, "axis"
    spans_nodes = True

    # In place of matrix.yaml's axes, and beside its allowances.
    only: tuple[str, ...] = ()
    allowed: tuple[str, ...] = ()
    # As in a TrainingTask, for the user's own run.
    keeps_stage: bool = False
    shows_sample: bool = False

    @classmethod
    def sessions(cls, stack: Stack, default: bool) -> list[Session]:
        wanted = any(axes_of(workload, stack) for workload in stack.levels[2].workloads.values() or [None])
        return [Session(stack, None, cls.kind, "Each workload against simpler runs of itself.")] if wanted else []

    @classmethod
    def tasks(cls, matrix: Matrix, session: Session, workloads: Sequence[str]) -> Sequence[RunnableTask]:
        cells = [Session(session.stack, stage) for stage in session.stack.stages] if session.suite == cls.kind else []
        return [
            cls.of(task)
            for name in workloads
            if cells and axes_of(matrix.workloads[name], session.stack)
            for cell in cells
            for kind in (ModuleTask, ScriptTask)
            for task in kind.tasks(matrix, cell, [name])
        ]

    @classmethod
    def of(cls, cell: TrainingTask, **fields: Any) -> "ParityTask":
        session = Session(cell.stack, None, cls.kind)
        fields |= {"keeps_stage": cell.keeps_stage, "usual_ranks": cell.usual_ranks}
        return cls(cell.matrix, session, cell.key.parity.workload, **fields)

    @cached_property
    def cell(self) -> TrainingTask:
        """The user's own run."""
        key = self.key.cell
        kind = ScriptTask if self.matrix.workloads[key.workload].script else ModuleTask
        session = Session(self.stack, key.stage)
        return kind(
            self.matrix,
            session,
            key.workload,
            keeps_stage=self.keeps_stage,
            trusts_caches=True,
            shows_sample=self.shows_sample,
            usual_ranks=self.usual_ranks,
            launched=self.launched,
        )

    @property
    def env(self) -> dict[str, str | None]:
        return self.cell.env

    @property
    def section(self) -> schema.Workload:
        return self.cell.section

    @property
    def optional(self) -> bool:
        return self.cell.optional

    @property
    def axes(self) -> list[str]:
        return [axis for axis in AXES if axis in (self.only or self.settings.parity or AXES)]

    @property
    def own_gates(self) -> schema.Gates:
        return self.gates().allowing(self.allowed)

    def facts(self, contents: Contents) -> dict[str, Any]:
        axes = ALL_AXES_AS_STORED if self.axes == list(AXES) else self.axes
        judging = {"axes": axes, "allow": self.own_gates.allow, "trajectory": self.own_gates.trajectory}
        return {"version": VERSION, "stage": self.cell.stage, "cell": self.cell.facts(contents), **judging}

    def code(self, contents: Contents) -> set[Path]:
        return self.cell.code(contents)

    def templates(self) -> list[str]:
        return self.cell.templates()

    def inputs(self, contents: Contents) -> list[PresentInput]:
        return [
            present._replace(input=present.input.changed(workload=self.name)) for present in self.cell.inputs(contents)
        ]

    def described(self, row: Row) -> Row:
        return self.cell.described(row)

    def run(self, rig: "Rig") -> Result:
        raise TypeError("a parity row has no job of its own: actions/parity_row.py derives it from stored runs")

    def concerns(self, entry: KnownFailure, item: Item) -> bool:
        is_for_cell = entry.workload in (None, self.cell.name) and self.cell.stage in (entry.stage or [self.cell.stage])
        return entry.axis == item.name and is_for_cell

    def judged(self, result: Result) -> Result:
        """The worse of the cell's own status and of the axes'. A row whose status the axes gave has no phase."""
        by_axes = result.items and not result.row.phase
        of_cell = self.cell.judged(result.with_row(status="passed", error="") if by_axes else result)
        if not result.items:
            return _unless_blameless(of_cell)
        if of_cell.row.status == "passed" and (why := why_unaudited(of_cell)):
            of_cell = of_cell.with_row(status="error", error=one_line(f"its steps were not judged, as {why}"))
        of_axes = super().judged(of_cell.with_row(status="passed", phase="", remarks=of_cell.row.note))
        if all(item.status == "skipped" for item in result.items):  # it is judged by its checks
            of_axes = of_axes.with_row(status="passed", error="")
        worse = min(of_cell.row, of_axes.row, key=lambda row: WORST_FIRST.index(row.status))
        return of_axes._replace(row=worse.changed(remarks=result.row.remarks, note=of_axes.row.note))


def _unless_blameless(result: Result) -> Result:
    """A run that never took a step, or met a limit of this machine, is no evidence against the training."""
    row = result.row
    cause = row.cause or ("not started" if row.phase in ("install", "import") else "")
    return result.with_row(status="error", cause=cause) if row.status == "failed" and cause else result
