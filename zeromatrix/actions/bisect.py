"""Finds the release or commit of a package at which a cell went bad."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from zeromatrix.actions.halving import Judgement, narrow, releases_between
from zeromatrix.actions.run import Options, plan, run_plan
from zeromatrix.actions.witnessing import run_for_stored
from zeromatrix.base import interrupts
from zeromatrix.base.errors import CouldNotTell, UsageError, suggest
from zeromatrix.base.git import git
from zeromatrix.cells.project import Project
from zeromatrix.environment import indexes
from zeromatrix.environment.recipe import find_site
from zeromatrix.matrix import requirements
from zeromatrix.matrix.packages import options_of
from zeromatrix.model.features import holds
from zeromatrix.model.records import Result
from zeromatrix.pages.terminal import Terminal
from zeromatrix.store.merge import merge
from zeromatrix.tasks.task import Session
from zeromatrix.verdict.facts import Facts, Finding, Pair
from zeromatrix.verdict.rules import WORKING, judge
from zeromatrix.verdict.sameness import DIFFERS
from zeromatrix.verdict.witnesses import with_stored_witnesses

Symptom = tuple[str, tuple[str, ...]]
# From GOOD's result, if it has one, and another version's.
Pairer = Callable[[Result | None, Result], Pair]


@dataclass(frozen=True)
class Candidate:
    label: str
    requirement: str


@dataclass(frozen=True)
class Rung:
    version: str
    judgement: Judgement
    why: str
    results: Sequence[Result]


@dataclass
class Bisection:
    first_bad: str | None = None
    last_good: str | None = None
    ladder: list[Rung] = field(default_factory=list)
    # Why there is no answer, where there is none.
    problem: str = ""

    @property
    def not_judged(self) -> list[str]:
        return [rung.version for rung in self.ladder if rung.judgement == "not judged"]

    @property
    def suspects(self) -> list[str]:
        """Versions between the two that could not be judged: the fault may have come with one of them."""
        versions = [rung.version for rung in self.ladder]
        if self.last_good is None or self.first_bad is None:
            return []
        return versions[versions.index(self.last_good) + 1 : versions.index(self.first_bad)]


def candidates(
    project: Project, session: Session, package: str, good: str, bad: str, repo: Path | None
) -> list[Candidate]:
    """The releases or commits from GOOD to BAD, both included."""
    if "/" in package or package.startswith("."):
        repo = Path(package).resolve()
        package = requirements.parse(str(repo)).package(project.root)
    name = canonicalize_name(package)
    current = session.stack.find(name, project.root)
    if current and current.requirement.path and repo is None:
        repo = current.requirement.local(project.root)
    prefix = f"{name}{current.requirement.extras if current else ''}"
    if repo is not None:
        commits = _commits(repo, good, bad)
        return [Candidate(commit[:10], f"{prefix} @ git+{repo.resolve().as_uri()}@{commit}") for commit in commits]
    python = find_site(project.tasks(session)[0]).python.version
    index, options = current.index if current else None, options_of(session.stack.install_steps)
    released = indexes.released_versions(project.matrix, name, index, python, options)
    ends = [_released(text, name, released) for text in (good, bad)]
    if ends[0] == ends[1]:
        raise UsageError("GOOD and BAD are the same version")
    return [Candidate(str(version), f"{prefix}=={version}") for version in releases_between(released, *ends)]


def _released(text: str, name: str, released: Sequence[Version]) -> Version:
    try:
        version = Version(text)
    except InvalidVersion:
        raise UsageError(f"{text!r} is not a version; for commits, name the checkout with --repo") from None
    if not any(version in (each, Version(each.public)) for each in released):
        raise UsageError(f"{name} has no release {text}{suggest(text, map(str, released))}")
    return version


def _commits(repo: Path, good: str, bad: str) -> list[str]:
    ends = []
    for ref in (good, bad):
        try:
            ends.append(git(repo, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}"))
        except CouldNotTell as error:
            raise UsageError(f"{ref!r} is not a commit of {repo} ({error})") from None
    span = f"{ends[0]}..{ends[1]}"
    descendants = set(git(repo, "rev-list", "--ancestry-path", span).split())
    if not descendants:
        raise UsageError(f"{good} is not an ancestor of {bad}")
    return [
        ends[0],
        *(
            commit
            for commit in git(repo, "rev-list", "--first-parent", "--reverse", span).split()
            if commit in descendants
        ),
    ]


def measurer(
    project: Project, session: Session, workloads: Sequence[str], terminal: Terminal
) -> Callable[[Candidate], list[Result]]:
    """Every run is stored at once and found again by its definition, so an interrupted search resumes."""

    held: dict[str, dict[str, str]] = {}

    def measure(candidate: Candidate) -> list[Result]:
        options = Options(workloads, [candidate.requirement], trial="bisect", held=dict(held), resume=True)
        rows = run_plan(project, plan(project, [session], options)[0], options, terminal)
        interrupts.check()
        if all(row.status == "skipped" for row in rows):
            raise CouldNotTell(f"nothing ran: {rows[0].error}")
        merged = merge(project)
        stored = merged.results
        for row in rows:
            if packages := merged.environment(row).get("packages"):
                held.setdefault(row.workload, packages)
        return [
            stored[row.key] if row.run and row.key in stored else Result(row) for row in rows if row.status != "skipped"
        ]

    return measure


def _bare_pair(good: Result | None, other: Result) -> Pair:
    return Pair(other.row.key, good and Facts.of(good), Facts.of(other))


def pairer(project: Project, session: Session, workloads: Sequence[str], terminal: Terminal) -> Pairer:
    """Gives each pair its workload's gates, and the runs that measure its noise."""
    gates = {task.name: task.gates() for task in project.tasks(session, workloads)}

    def paired(good: Result | None, other: Result) -> Pair:
        pair = replace(_bare_pair(good, other), gates=gates[other.row.workload])
        return with_stored_witnesses(
            pair, [merge(project)] * 2, partial(run_for_stored, terminal, project), places=False
        )

    return paired


def search(
    versions: Sequence[Candidate],
    measure: Callable[[Candidate], list[Result]],
    scan: bool = False,
    paired: Pairer = _bare_pair,
) -> Bisection:
    """Finds the first version that shows the last one's symptom."""
    last = len(versions) - 1
    good = measure(versions[0])
    unfit = next(
        (each.row for each in good if each.row.status == "error" or (each.row.status != "passed" and not each.items)),
        None,
    )
    not_good = f"{versions[0].label} is not good: {unfit.status}: {unfit.error}" if unfit else ""
    if unfit and not scan:
        rung = Rung(versions[0].label, "not judged", unfit.error, good)
        return Bisection(ladder=[rung], problem=not_good)
    measured = {0: good, last: measure(versions[last])}
    symptoms = _symptoms(good, measured[last], paired)

    def rung_at(position: int) -> Rung:
        if position not in measured:
            measured[position] = measure(versions[position])
        return Rung(versions[position].label, *_judge(good, measured[position], symptoms, paired), measured[position])

    low, high = 0, last
    if scan:
        judged = [rung_at(position).judgement for position in range(len(versions))]
        high = judged.index("bad") if "bad" in judged else last
        low = max((position for position in range(high) if judged[position] == "good"), default=0)
    elif symptoms:
        low, high = narrow(low, high, lambda position, _: rung_at(position).judgement)
    ladder = [rung_at(position) for position in sorted(measured)]
    if unfit:
        return Bisection(ladder=ladder, problem=not_good)
    if not symptoms:
        return Bisection(
            ladder=ladder, problem=f"{versions[last].label} is not bad: {ladder[-1].why or 'it shows no regression'}"
        )
    return Bisection(versions[high].label, versions[low].label, ladder)


def _findings(good: Sequence[Result], other: Sequence[Result], paired: Pairer) -> Sequence[Finding]:
    before = {result.row.workload: result for result in good}
    return judge([paired(before.get(result.row.workload), result) for result in other]).findings


def _all_symptoms(good: Sequence[Result], other: Sequence[Result], paired: Pairer) -> dict[Symptom, str]:
    regressions = [each for each in _findings(good, other, paired) if each.level == "no-go" and each.symptom]
    return {(finding.key.workload, finding.symptom): finding.text for finding in regressions if finding.key}


def _symptoms(good: Sequence[Result], bad: Sequence[Result], paired: Pairer) -> dict[Symptom, str]:
    """A failure outranks the break counts that came with it."""
    found = _all_symptoms(good, bad, paired)
    return {symptom: text for symptom, text in found.items() if symptom[1][0] == "failed"} or found


def _judge(
    good: Sequence[Result], results: Sequence[Result], symptoms: dict[Symptom, str], paired: Pairer
) -> tuple[Judgement, str]:
    shown = _symptoms(good, results, paired)
    if same := [text for symptom, text in shown.items() if symptom in symptoms]:
        return "bad", same[0]
    for each in _findings(good, results, paired) if any(symptom[0] == DIFFERS for _, symptom in symptoms) else ():
        if each.part == "training" and each.level == "could-not-tell":
            return "not judged", each.text
    for row, items in ((result.row, result.items) for result in results):
        sought = [symptom for workload, symptom in symptoms if workload == row.workload]
        tests = {symptom[1] for symptom in sought if symptom[0] == "item"}
        causes = {symptom[1] for symptom in sought if symptom[0] == "cause"}
        passed = [item.name for item in items if item.status == "passed"]
        if items and (hidden := [cause for cause in causes if not any(holds(name, cause) for name in passed)]):
            return "not judged", f"no case with {min(hidden)} passed"
        if tests and not row.phase:
            if unproved := tests - {item.name for item in items if item.status in WORKING}:
                return "not judged", f"{min(unproved)} did not run"
        elif (sought or not symptoms) and row.status != "passed" and (row.phase or row.status == "error"):
            return "not judged", f"{row.status}{f' in {row.phase}' if row.phase else ''}: {row.error}"
    return "good", ""
