"""Which stages and workloads an upgrade tries, and on how many ranks."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import mkdtemp

from zeromatrix.actions.upgrade import ranks
from zeromatrix.actions.upgrade.own_script import own_stage
from zeromatrix.actions.upgrade.pairing import Pairing, Reuse, Subject
from zeromatrix.actions.upgrade.sides import Request, Side
from zeromatrix.base.errors import UsageError
from zeromatrix.kinds.training import TrainingTask
from zeromatrix.matrix.schema import Gates
from zeromatrix.pages.terminal import Terminal
from zeromatrix.store import runs
from zeromatrix.verdict.facts import Unchecked

DEFAULT_GATES = Gates(breaks="user", memory=1.1)
# accelerate's default, and the first guess for a script whose stage is in no file.
USUAL_STAGE = 2


def pairings(
    request: Request, old: Side, new: Side, scratch: Path, terminal: Terminal
) -> tuple[list[Pairing], list[Unchecked]]:
    """One for each stage and workload, and what their ranks leave unchecked. It may run OLD to find out."""
    planner = _Planner(request, old, new, scratch, terminal)
    if request.stages or not request.script:
        sessions = TrainingTask.sessions(new.stack, True)
        planned = planner.at(request.stages or [each.stage for each in sessions if each.stage is not None])
    elif (stage := own_stage(new.project.matrix)) is not None:
        planned = planner.at([stage])
    else:
        planned = planner.at([USUAL_STAGE])
        if (stage := planned[0][0].engines_stage) != USUAL_STAGE:
            planned = planner.at([stage])
    limits = [
        Unchecked(
            pairing.new_subject.task.key, "several ranks", f"one rank only, so no fault between ranks can show; {why}"
        )
        for pairing, why in planned
        if pairing.new_subject.task.world == 1
    ]
    return [pairing for pairing, _ in planned], limits


class _Planner:
    def __init__(self, request: Request, old: Side, new: Side, scratch: Path, terminal: Terminal) -> None:
        self._request, self._old, self._new, self._scratch, self._terminal = request, old, new, scratch, terminal
        self._reuse = Reuse(request.resume, frozenset(folder.name for folder in runs.folders(new.project.results)))

    def at(self, stages: Sequence[int]) -> list[tuple[Pairing, str]]:
        """Each pairing, with why it doesn't have two ranks."""
        old, new, found = self._old, self._new, []
        for stage in dict.fromkeys(stages):
            for name in dict.fromkeys(self._request.workloads or new.project.default_workloads):
                was, now = old.task(stage, name), new.task(stage, name)
                if was and now:
                    found.append(self._with_ranks(Subject(old.project, was), Subject(new.project, now)))
        if not found:
            raise UsageError("no workload runs at these stages; see --stage, --workload, and `stages` in matrix.yaml")
        return found

    def _with_ranks(self, old: Subject, new: Subject) -> tuple[Pairing, str]:
        if ranks.is_stated(old.task) or ranks.is_stated(new.task):
            return self._pairing(old, new), "try --ranks 2"
        if obstacle := ranks.why_not_two(old.task) or ranks.why_not_two(new.task):
            return self._pairing(old, new), obstacle
        pairing = self._pairing(ranks.on_two_ranks(old), ranks.on_two_ranks(new))
        result = pairing.old.result
        # The script may have its batch sizes in code, or be written for one rank.
        if result.steps or result.row.phase not in ("init", "train") or pairing.engines_stage != old.task.stage:
            return pairing, ""
        self._terminal.say("OLD doesn't train on two ranks, so both sides get one", "bold")
        return self._pairing(old, new), f"on two, OLD doesn't train: {result.row.error}"

    def _pairing(self, old: Subject, new: Subject) -> Pairing:
        gates = new.task.gates(DEFAULT_GATES).allowing(self._request.allowed)
        return Pairing(old, new, Path(mkdtemp(dir=self._scratch)), self._terminal, self._reuse, gates)
