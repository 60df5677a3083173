"""Runs both sides, judges them, and searches on no-go."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp

from zeromatrix.actions import faults
from zeromatrix.actions.sides.naming import sides
from zeromatrix.actions.sides.planning import Planner
from zeromatrix.actions.sides.request import Request
from zeromatrix.actions.sides.subject import Measured, Subject
from zeromatrix.actions.upgrade import remedy
from zeromatrix.actions.upgrade.mixing import Resolved, build
from zeromatrix.actions.upgrade.pairing import Pairing, Reuse
from zeromatrix.actions.upgrade.search import search
from zeromatrix.base import locks
from zeromatrix.base.errors import CouldNotTell, StackFault, Unavailable, UsageError
from zeromatrix.base.secrets import mask_addresses
from zeromatrix.base.text import counted
from zeromatrix.cells.project import Project
from zeromatrix.matrix.schema import Gates
from zeromatrix.pages.answers import files
from zeromatrix.pages.terminal import Terminal
from zeromatrix.store import runs
from zeromatrix.verdict.answer import Answer, SearchResult, changes
from zeromatrix.verdict.facts import Unchecked
from zeromatrix.verdict.rules import Verdict, judge
from zeromatrix.verdict.sameness import DIFFERS

DEFAULT_GATES = Gates(breaks="user", memory=1.1)


@dataclass(frozen=True, kw_only=True)
class UpgradeRequest(Request):
    old: str
    # None for OLD with what is added, and all else as it is there.
    new: str | None
    search: bool = True
    resume: bool = False


def upgrade(
    request: UpgradeRequest, project: Project, terminal: Terminal, before_search: Callable[[Answer], None]
) -> Answer:
    """`before_search` gets the verdict as soon as there is one, if a search for the culprit follows."""
    with locks.scratch_folder() as scratch:
        both = sides(request, (request.old, request.new or request.old), project, scratch)
        files.prepare(project.results, files.UPGRADE)
        reuse = Reuse(request.resume, frozenset(folder.name for folder in runs.folders(project.results)))

        def pairing_of(subjects: Sequence[Subject]) -> Pairing:
            old, new = subjects
            new = new if request.new else _holding_versions_of(old, new, terminal)
            gates = new.task.gates(DEFAULT_GATES).allowing(request.allowed)
            return Pairing(old, new, Path(mkdtemp(dir=scratch)), terminal, reuse, gates)

        pairings, limits = Planner(request, both, "OLD", pairing_of, lambda each: each.old.result, terminal).plan()
        news = [pairing.follow(pairing.new_subject) for pairing in pairings]
        verdict = judge([pairing.pair(new, with_axes=True) for pairing, new in zip(pairings, news, strict=True)])
        verdict = _explained(verdict, pairings, news, terminal)
        olds = [Resolved(pairing.old, pairing.old.packages) for pairing in pairings]
        packages = {
            change
            for old, new in zip(olds, news, strict=True)
            if old.versions and new.packages
            for change in changes(old.labels, Resolved(new, new.packages).labels)
        }
        limits += [*_unpinned(olds), *_reused(pairings, news), *_of_the_command(news)]
        new_name = " with ".join([request.new or request.old, *request.added])
        answer = Answer(
            mask_addresses(request.old),
            mask_addresses(new_name),
            replace(verdict, unchecked=[*verdict.unchecked, *limits]),
            sorted(packages),
            SearchResult(state="running" if request.search else "off"),
        )
        answer = replace(answer, known_faults=faults.of_upgrade([each.old for each in pairings], news))
        if not (request.search and verdict.outcome == "no-go"):
            return answer
        before_search(answer)
        return replace(answer, search=search(pairings, news, verdict, terminal))


def _holding_versions_of(old: Subject, new: Subject, terminal: Terminal) -> Subject:
    with suppress(StackFault, CouldNotTell, Unavailable), terminal.progress(str(old.task.stack.id)) as progress:
        versions, stack = build(old, progress).versions, new.task.stack
        bumps = [each.requirement for step in stack.install_steps for each in step]
        is_met = (not each.location and each.name in versions and each.allows(versions[each.name]) for each in bumps)
        if stack.levels[0].environment and all(is_met):  # as with pip, nothing would be installed
            has = f"{bumps[-1].name} {versions[bumps[-1].name]}"
            raise UsageError(f"--with changes nothing, as the environment has {has}; name the version to try")
        return Subject(new.project, new.task.holding(versions))
    return new  # OLD's own run says why


def _explained(verdict: Verdict, pairings: Sequence[Pairing], news: Sequence[Measured], terminal: Terminal) -> Verdict:
    """A side that fails a check needs no setting to explain it."""
    runs = {new.result.row.key: (pairing, new) for pairing, new in zip(pairings, news, strict=True)}
    findings = [
        remedy.explained(each, *runs[each.key], terminal)
        if each.key and each.symptom[:1] == (DIFFERS,) and runs[each.key][1].result.row.status != "failed"
        else each
        for each in verdict.findings
    ]
    return replace(verdict, findings=findings)


def _reused(pairings: Sequence[Pairing], news: Sequence[Measured]) -> Iterator[Unchecked]:
    rows = [
        (pairing, side.result.row) for pairing, new in zip(pairings, news, strict=True) for side in (pairing.old, new)
    ]
    if dates := [row.started[:10] for pairing, row in rows if row.run in pairing.reuse.earlier]:
        reason = f"--resume reused {counted(len(dates), 'stored run')}, the oldest of {min(dates)}"
        yield Unchecked(None, "newer releases, and data or variables that have changed since", reason)


def _of_the_command(news: Sequence[Measured]) -> Iterator[Unchecked]:
    """How it was cut short, and what its ranks were."""
    for row in (new.result.row for new in news):
        if said := [remark for remark in row.remarks.split("; ") if remark.startswith("the command")]:
            yield Unchecked(row.key, "the command as you run it", "; ".join(said))


def _unpinned(olds: Sequence[Resolved]) -> Iterator[Unchecked]:
    if unpinned := list(dict.fromkeys(name for old in olds for name in old.unpinned())):
        reason = f"OLD leaves {counted(len(unpinned), 'package')} unpinned, so yours may differ: {', '.join(unpinned)}"
        yield Unchecked(None, "your own versions of some packages", reason)
