"""Which stages and workloads are tried, and on how many ranks. Some of that only the first side's run can tell."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import product

from zeromatrix.actions.sides import ranks
from zeromatrix.actions.sides.naming import ProjectStack
from zeromatrix.actions.sides.own_script import likely_stage
from zeromatrix.actions.sides.request import Request
from zeromatrix.base.errors import UsageError
from zeromatrix.base.text import counted
from zeromatrix.experiments.runs import Runs
from zeromatrix.experiments.spec import RunSpec, Side
from zeromatrix.kinds.conditions import LAUNCHER_RANKS
from zeromatrix.model.records import STAGE
from zeromatrix.pages.terminal import Terminal
from zeromatrix.protocol.stages import Stage, label, parsed
from zeromatrix.verdict.facts import Unchecked

HINT = "try --ranks 2"
SEE_STAGES = "see --stage, --workload, and `stages` in matrix.yaml"


@dataclass(frozen=True)
class PlannedCell:
    """One stage and workload."""

    sides: Sequence[Side]
    first_run: RunSpec
    unchecked: Sequence[Unchecked] = ()


@dataclass(frozen=True)
class Planner:
    request: Request
    stacks: Sequence[ProjectStack]
    runs: Runs
    terminal: Terminal
    _: KW_ONLY
    # What messages call the first side.
    name: str
    # Gives the first side's run, from all sides of a cell.
    first_run: Callable[[Sequence[Side]], RunSpec]

    def plan(self) -> list[PlannedCell]:
        last = self.stacks[-1]
        if self.request.stages or not self.request.script:
            return self._at(self.request.stages or last.stack.stages, keeps_stage=False)
        guess, tried, cells = likely_stage(last.project.matrix), set(), []
        # A cell of torch's learns only that the script wants DeepSpeed, and the next run at which stage.
        while guess not in tried:
            tried.add(guess)
            cells = self._at([guess], keeps_stage=True)
            guess = self._engines_stage(cells[0].first_run, guess)
        return cells

    def _engines_stage(self, run: RunSpec, guess: Stage) -> Stage:
        return parsed(self.runs.get(run)[0].conditions_of("setting").get(STAGE, guess))

    def _at(self, stages: Sequence[Stage], *, keeps_stage: bool) -> list[PlannedCell]:
        cells = {}
        names = self.request.workloads or self.request.usual_workloads or self.stacks[-1].project.default_workloads
        for stage, name in product(stages, names):
            sides = [
                Side(stack.project, replace(task, keeps_stage=keeps_stage))
                for stack in self.stacks
                if (task := stack.task(stage, name))
            ]
            if len(sides) == len(self.stacks):
                cells[stage, name] = sides
        if not cells:
            raise UsageError(f"no workload runs at these stages; {SEE_STAGES}")
        # The verdict of the other cells would be taken for theirs too.
        for stage in set(self.request.stages) - {stage for stage, _ in cells}:
            raise UsageError(f"no workload runs at {label(stage)}; {SEE_STAGES}")
        for name in set(self.request.workloads) - {name for _, name in cells}:
            raise UsageError(f"the workload {name} runs at none of these stages; {SEE_STAGES}")
        return list(map(self._with_ranks, cells.values()))

    def _with_ranks(self, sides: Sequence[Side]) -> PlannedCell:
        """On two ranks, unless a number is stated or two don't work."""
        tasks = [side.task for side in sides]
        why = HINT if any(map(ranks.is_stated, tasks)) else next(filter(None, map(ranks.why_not_two, tasks)), "")
        if not why:
            cell = self._cell(list(map(ranks.on_two_ranks, sides)), HINT)
            (result,), stage = self.runs.get(cell.first_run), tasks[0].stage
            # The script may have its batch sizes in code, or be written for one rank.
            may_need_one = not result.row.optimizer_steps and result.row.phase in ("init", "train") and result.row.torch
            is_launchers = LAUNCHER_RANKS in result.conditions_of("handover")
            if not may_need_one or is_launchers or self._engines_stage(cell.first_run, stage) != stage:
                return cell
            self.terminal.say(f"{self.name} doesn't train on two ranks, so it is tried on one", "bold")
            why = f"on two, {self.name} doesn't train: {result.row.error}"
        return self._cell(sides, why)

    def _cell(self, sides: Sequence[Side], why_one_rank: str) -> PlannedCell:
        run, task = self.first_run(sides), sides[-1].task
        if (self.runs.get(run)[0].row.ranks or task.world) > 1:
            return PlannedCell(sides, run)
        why = f"one rank only, so no fault between ranks can show; {why_one_rank}"
        return PlannedCell(sides, run, [Unchecked(task.key, "several ranks", why)])


def reuse_note(runs: Runs) -> list[Unchecked]:
    if not (dates := [row.started[:10] for row in runs.reused.values()]):
        return []
    reason = f"--resume reused {counted(len(dates), 'stored run')}, the oldest of {min(dates)}"
    return [Unchecked(None, "newer releases, and data or variables that have changed since", reason)]
