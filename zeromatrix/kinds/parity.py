"""The parity suite: a row for each workload and stage, which is that cell's run with an item for each axis."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zeromatrix.base.text import printable
from zeromatrix.kinds.checks import WORST_FIRST
from zeromatrix.kinds.conditions import LAUNCHER_RANKS
from zeromatrix.kinds.module import ModuleTask
from zeromatrix.kinds.runnable import RunnableTask
from zeromatrix.kinds.script import ScriptTask
from zeromatrix.kinds.suite import Suite
from zeromatrix.kinds.training import TrainingTask
from zeromatrix.matrix import schema
from zeromatrix.matrix.load import Matrix
from zeromatrix.matrix.schema import KnownFailure
from zeromatrix.model.axes import AXES, Axis
from zeromatrix.model.records import PARITY, STAGE, Check, Item, Key, Result, Row
from zeromatrix.protocol.variation import AS_IT_IS
from zeromatrix.tasks.sources import Contents
from zeromatrix.tasks.stack import Stack, merged
from zeromatrix.tasks.task import PresentInput, Session

if TYPE_CHECKING:
    from zeromatrix.parity.axes import Outcome
    from zeromatrix.probing.rig import Rig

# Raise it when the axes or their judging change, so that older rows go out of date.
VERSION = 2
LATER_STEPS = "later-steps"
# What the cell's own row says of compiling.
COMPILE_COLUMNS = ("breaks", "dynamo_breaks", "graphs", "model_graphs", "recompiles", "skipped_frames", "settled")


def axes_of(workload: schema.Workload | None, stack: Stack) -> list[Axis] | None:
    """None where matrix.yaml doesn't say."""
    return merged(schema.RunSettings, [workload, *stack.levels]).parity


@dataclass(frozen=True)
class ParityTask(Suite):
    kind, noun = PARITY, "axis"
    spans_nodes = True

    # In place of matrix.yaml's axes, and beside its allowances.
    only: tuple[Axis, ...] = ()
    allowed: tuple[str, ...] = ()
    # As in a TrainingTask, for the user's own run.
    spared: frozenset[str] = frozenset()
    keeps_stage: bool = False
    trusts_caches: bool = True
    # Is told each axis's whole outcome, of which a row keeps only the words.
    on_outcome: Callable[[Key, Axis, "Outcome"], None] | None = field(default=None, compare=False)

    @classmethod
    def sessions(cls, stack: Stack, default: bool) -> list[Session]:
        wanted = any(axes_of(each, stack) for each in stack.levels[2].workloads.values() or [None])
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
        names = ("spared", "keeps_stage", "trusts_caches", "usual_ranks", "launched")
        shared = {name: getattr(self, name) for name in names}
        return kind(self.matrix, session, key.workload, for_parity=True, **shared)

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
    def axes(self) -> list[Axis]:
        return [axis for axis in AXES if axis in (self.only or self.settings.parity or AXES)]

    @property
    def _gates(self) -> schema.Gates:
        return self.gates().allowing(self.allowed)

    def facts(self, contents: Contents) -> dict[str, Any]:
        judging = {"axes": self.axes, "allow": self._gates.allow, "trajectory": self._gates.trajectory}
        return {"version": VERSION, "stage": self.cell.stage, "cell": self.cell.facts(contents), **judging}

    def code(self, contents: Contents) -> set[Path]:
        return self.cell.code(contents)

    def templates(self) -> list[str]:
        return self.cell.templates()

    def inputs(self, contents: Contents) -> list[PresentInput]:
        return [each._replace(input=each.input.changed(workload=self.name)) for each in self.cell.inputs(contents)]

    def described(self, row: Row) -> Row:
        return self.cell.described(row)

    def run(self, rig: "Rig") -> Result:
        # NumPy is slow to import, and listing the sessions needs none of it.
        from zeromatrix.comparison.excuses import Excuses
        from zeromatrix.comparison.reach import why_not_later
        from zeromatrix.kinds.parity_runs import Runner, own_run
        from zeromatrix.parity.axes import judge
        from zeromatrix.parity.runs import OWN, Runs

        may_restart = self.cell.kind == "script" and self.settings.checks.get("resume", True)
        runner = Runner(self.cell, rig, restarts=may_restart and "restart" in self.axes)
        runs = Runs(runner.train, Excuses.of(self._gates.allow, self._gates.trajectory))
        result, own = runs.result(OWN), own_run(self.cell, runs, may_restart)
        outcomes = {axis: judge(axis, runs, own) for axis in self.axes} if own else {}
        items = [self._item(axis, outcome) for axis, outcome in outcomes.items()]
        if self.on_outcome:
            for axis, outcome in outcomes.items():
                self.on_outcome(self.key, axis, outcome)
        checks = [each.changed(workload=self.name) for each in result.checks]
        if own and (why := why_not_later(result, own.trace)):
            why = "; ".join(filter(None, [why, own.trace.engines[0].header.schedule_cut]))
            checks.append(Check(workload=self.name, name=LATER_STEPS, status="skipped", detail=why))
        row = result.row.changed(**self.key._asdict(), **dict.fromkeys(COMPILE_COLUMNS), compile_error="")
        inputs = [each.changed(workload=self.name) for each in result.inputs]
        conditions = [
            each.changed(workload=self.name) for each in result.conditions if each.name in (STAGE, LAUNCHER_RANKS)
        ]
        return Result(row, items=items, checks=checks, inputs=inputs, conditions=conditions)

    def _item(self, axis: Axis, outcome: "Outcome") -> Item:
        first = outcome.difference
        return Item.model_validate(
            {
                "workload": self.name,
                "name": axis,
                "status": outcome.status,
                "error": " ".join(printable(outcome.detail).split()),
                "figure": first and first.figure,
                "difference": json.dumps(first.as_json()) if first else "",
                "against": json.dumps(asdict(outcome.against)) if outcome.against != AS_IT_IS else "",
            }
        )

    def concerns(self, entry: KnownFailure, item: Item) -> bool:
        is_for_cell = entry.workload in (None, self.cell.name) and self.cell.stage in (entry.stage or [self.cell.stage])
        return entry.axis == item.name and is_for_cell

    def judged(self, result: Result) -> Result:
        """The worse of the cell's own status and of the axes'. A row whose status the axes gave has no phase."""
        by_axes = result.items and not result.row.phase
        own = self.cell.judged(result.with_row(status="passed", error="") if by_axes else result)
        if not result.items:
            return own
        of_axes = super().judged(own.with_row(status="passed", phase="", remarks=own.row.note))
        worse = min(own.row, of_axes.row, key=lambda each: WORST_FIRST.index(each.status))
        return of_axes._replace(row=worse.changed(remarks=result.row.remarks, note=of_axes.row.note))
