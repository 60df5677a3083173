"""Which stages and workloads are tried, and on how many ranks. Some of that only the first side's run can tell."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Generic, TypeVar

from zeromatrix.actions.sides import ranks
from zeromatrix.actions.sides.naming import Side
from zeromatrix.actions.sides.own_script import likely_stage
from zeromatrix.actions.sides.request import Request
from zeromatrix.actions.sides.subject import Subject
from zeromatrix.base.errors import UsageError
from zeromatrix.kinds.conditions import LAUNCHER_RANKS
from zeromatrix.kinds.training import TrainingTask
from zeromatrix.model.records import STAGE, Result
from zeromatrix.pages.terminal import Terminal
from zeromatrix.protocol.stages import Stage, label, parsed
from zeromatrix.verdict.facts import Unchecked

HINT = "try --ranks 2"
SEE_STAGES = "see --stage, --workload, and `stages` in matrix.yaml"
T = TypeVar("T")


@dataclass(frozen=True)
class Planner(Generic[T]):
    request: Request
    sides: Sequence[Side]
    # What messages call the first side.
    name: str
    # Makes the caller's own record of one stage and workload, from each side's task.
    begin: Callable[[Sequence[Subject]], T]
    # The first side's result in such a record. It is asked for only where it is needed.
    first_result: Callable[[T], Result]
    terminal: Terminal
    # In place of the matrix's default workloads.
    usual_workloads: Sequence[str] = ()

    def plan(self) -> tuple[list[T], list[Unchecked]]:
        """A record for each stage and workload, and what their ranks leave unchecked."""
        last = self.sides[-1]
        if self.request.stages or not self.request.script:
            planned = self._at(self.request.stages or last.stack.stages)
        else:
            guess = likely_stage(last.project.matrix)
            planned = self._at([guess], keeps_stage=True)
            tried = {guess}
            # A cell of torch's learns only that the script wants DeepSpeed, and the next run at which stage.
            while (guess := self._engines_stage(planned[0][0], guess)) not in tried:
                tried.add(guess)
                planned = self._at([guess], keeps_stage=True)
        limits = [
            Unchecked(task.key, "several ranks", f"one rank only, so no fault between ranks can show; {why or HINT}")
            for record, task, why in planned
            if (self.first_result(record).row.ranks or task.world) == 1
        ]
        return [record for record, *_ in planned], limits

    def _engines_stage(self, record: T, guess: Stage) -> Stage:
        return parsed(self.first_result(record).conditions_of("setting").get(STAGE, guess))

    def _at(self, stages: Sequence[Stage], keeps_stage: bool = False) -> list[tuple[T, TrainingTask, str]]:
        cells = {}
        names = self.request.workloads or self.usual_workloads or self.sides[-1].project.default_workloads
        for stage, name in product(stages, names):
            subjects = [
                Subject(side.project, replace(task, keeps_stage=keeps_stage))
                for side in self.sides
                if (task := side.task(stage, name))
            ]
            if len(subjects) == len(self.sides):
                cells[stage, name] = subjects
        if not cells:
            raise UsageError(f"no workload runs at these stages; {SEE_STAGES}")
        # The verdict of the other cells would be taken for theirs too.
        for stage in set(self.request.stages) - {stage for stage, _ in cells}:
            raise UsageError(f"no workload runs at {label(stage)}; {SEE_STAGES}")
        for name in set(self.request.workloads) - {name for _, name in cells}:
            raise UsageError(f"the workload {name} runs at none of these stages; {SEE_STAGES}")
        return list(map(self._with_ranks, cells.values()))

    def _with_ranks(self, subjects: Sequence[Subject]) -> tuple[T, TrainingTask, str]:
        """The record, the last side's task, and why that doesn't have two ranks."""
        tasks = [each.task for each in subjects]
        why = HINT if any(map(ranks.is_stated, tasks)) else next(filter(None, map(ranks.why_not_two, tasks)), "")
        if not why:
            on_two = list(map(ranks.on_two_ranks, subjects))
            record, stage = self.begin(on_two), tasks[0].stage
            row = self.first_result(record).row
            # The script may have its batch sizes in code, or be written for one rank.
            may_need_one = not row.optimizer_steps and row.phase in ("init", "train") and row.torch
            is_launchers = LAUNCHER_RANKS in self.first_result(record).conditions_of("handover")
            if not may_need_one or is_launchers or self._engines_stage(record, stage) != stage:
                return record, on_two[-1].task, ""
            self.terminal.say(f"{self.name} doesn't train on two ranks, so it is tried on one", "bold")
            why = f"on two, {self.name} doesn't train: {row.error}"
        return self.begin(subjects), tasks[-1], why
