"""Runs what is missing on both sides, judges it, and searches on no-go."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from zeromatrix.actions.init import RESULTS_IGNORE
from zeromatrix.actions.upgrade import remedy
from zeromatrix.actions.upgrade.mixing import Resolved
from zeromatrix.actions.upgrade.own_script import own_stage
from zeromatrix.actions.upgrade.pairing import Measured, Pairing, Subject
from zeromatrix.actions.upgrade.search import search
from zeromatrix.actions.upgrade.sides import Request, Side, sides
from zeromatrix.base import locks
from zeromatrix.base.errors import UsageError
from zeromatrix.base.files import write_whole
from zeromatrix.cells.project import Project
from zeromatrix.kinds.training import TrainingTask
from zeromatrix.pages import upgrade_page
from zeromatrix.pages.terminal import Terminal
from zeromatrix.verdict.answer import Answer, SearchResult, changes
from zeromatrix.verdict.facts import Unchecked
from zeromatrix.verdict.rules import Verdict, judge
from zeromatrix.verdict.trajectory import PARTS_FROM_OLD

# accelerate's default, and the first guess for a script whose stage is in no file.
USUAL_STAGE = 2


def upgrade(request: Request, project: Project, terminal: Terminal) -> Answer:
    with locks.scratch_folder() as scratch:
        old_side, new_side = sides(request, project, scratch)
        if not project.results.exists():
            write_whole(project.results / ".gitignore", RESULTS_IGNORE)
        upgrade_page.withdraw(project.results)
        pairings = _pairings(request, old_side, new_side, scratch, terminal)
        news = [pairing.follow(pairing.new_subject) for pairing in pairings]
        verdict = judge([pairing.pair(new) for pairing, new in zip(pairings, news, strict=True)])
        verdict = _explained(verdict, pairings, news, terminal)
        found = (
            search(pairings, news, verdict, terminal)
            if request.search and verdict.outcome == "no-go"
            else SearchResult()
        )
        olds = [Resolved(pairing.old, pairing.old.packages) for pairing in pairings]
        packages = {
            change
            for old, new in zip(olds, news, strict=True)
            if old.versions and new.packages
            for change in changes(old.labels, Resolved(new, new.packages).labels)
        }
        verdict = replace(verdict, unchecked=[*verdict.unchecked, *_limits(olds, news)])
    return Answer(request.old, request.new, verdict, sorted(packages), found)


def _pairings(request: Request, old: Side, new: Side, scratch: Path, terminal: Terminal) -> list[Pairing]:
    def at(stages: Sequence[int]) -> list[Pairing]:
        found = []
        for stage in dict.fromkeys(stages):
            for name in dict.fromkeys(request.workloads or new.project.default_workloads):
                was, now = old.task(stage, name), new.task(stage, name)
                if was and now:
                    subjects = Subject(old.project, was), Subject(new.project, now)
                    found.append(Pairing(*subjects, scratch / f"zero{stage}-{name}", terminal))
        if not found:
            raise UsageError("no workload runs at these stages; see --stage, --workload, and `stages` in matrix.yaml")
        return found

    if request.stages or not request.script:
        return at(
            request.stages or [each.stage for each in TrainingTask.sessions(new.stack, True) if each.stage is not None]
        )
    if (stage := own_stage(new.project.matrix)) is not None:
        return at([stage])
    guessed = at([USUAL_STAGE])
    return guessed if guessed[0].engines_stage == USUAL_STAGE else at([guessed[0].engines_stage])


def _explained(verdict: Verdict, pairings: Sequence[Pairing], news: Sequence[Measured], terminal: Terminal) -> Verdict:
    """A side that fails a check needs no setting to explain it."""
    runs = {new.result.row.key: (pairing, new) for pairing, new in zip(pairings, news, strict=True)}
    findings = [
        remedy.explained(each, *runs[each.key], terminal)
        if each.key and each.symptom == PARTS_FROM_OLD and runs[each.key][1].result.row.status != "failed"
        else each
        for each in verdict.findings
    ]
    return replace(verdict, findings=findings)


def _limits(olds: Sequence[Resolved], news: Sequence[Measured]) -> Iterator[Unchecked]:
    if any(new.task.world == 1 for new in news):
        yield Unchecked(None, "several ranks", "one rank only, so no fault between ranks can show; try --ranks 2")
    if unpinned := list(dict.fromkeys(name for old in olds for name in old.unpinned())):
        reason = f"OLD leaves these unpinned, so yours may differ: {', '.join(unpinned)}"
        yield Unchecked(None, "your own versions of some packages", reason)
