"""Finds the release or commit of a package at which a cell went bad."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from zeromatrix.actions.halving import narrow, releases_between
from zeromatrix.actions.run import Options, plan, run_plan
from zeromatrix.actions.stored_sides import stored_run
from zeromatrix.base import interrupts
from zeromatrix.base.errors import CouldNotTell, UsageError, suggest
from zeromatrix.base.git import git
from zeromatrix.cells.project import Project
from zeromatrix.environment import indexes
from zeromatrix.environment.recipe import find_site
from zeromatrix.experiments.experiment import Experiment
from zeromatrix.experiments.judge import judge
from zeromatrix.experiments.runs import Runs
from zeromatrix.experiments.shows import Judgement, Showing, shows
from zeromatrix.experiments.spec import RunSpec
from zeromatrix.matrix import requirements
from zeromatrix.matrix.packages import options_of
from zeromatrix.model.records import Result
from zeromatrix.pages.terminal import Terminal
from zeromatrix.store.merge import merge
from zeromatrix.tasks.task import Session
from zeromatrix.verdict.facts import Finding
from zeromatrix.verdict.verdict import Verdict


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
    if not any(version in (release, Version(release.public)) for release in released):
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


class Ladder:
    """The versions of one bisection. Every run is stored and found again, so an interrupted search resumes."""

    def __init__(
        self, project: Project, session: Session, workloads: Sequence[str], runs: Runs, terminal: Terminal
    ) -> None:
        self._project, self._session, self._workloads = project, session, workloads
        self._runs, self._terminal = runs, terminal
        self._gates = {task.name: task.gates() for task in project.tasks(session, workloads)}
        self._held: dict[str, dict[str, str]] = {}
        self._rows: dict[Candidate, dict[str, RunSpec]] = {}

    def results(self, version: Candidate) -> list[Result]:
        return self._runs.get(*self._measured(version).values())

    def verdicts(self, good: Candidate, version: Candidate) -> list[Verdict]:
        """One for each workload."""
        references = self._measured(good)
        return [
            judge(Experiment(reference=references[name], candidate=run, locates=False), self._runs, self._gates[name])
            for name, run in self._measured(version).items()
            if name in references
        ]

    def _measured(self, version: Candidate) -> dict[str, RunSpec]:
        if version in self._rows:
            return self._rows[version]
        project = self._project
        options = Options(self._workloads, [version.requirement], trial="bisect", held=dict(self._held), resume=True)
        rows = run_plan(project, plan(project, [self._session], options)[0], options, self._terminal)
        interrupts.check()
        if all(row.status == "skipped" for row in rows):
            raise CouldNotTell(f"nothing ran: {rows[0].error}")
        merged, self._rows[version] = merge(project), {}
        for row in (row for row in rows if row.status != "skipped"):
            if packages := merged.environment(row).get("packages"):
                self._held.setdefault(row.workload, packages)
            result = merged.results[row.key] if row.run and row.key in merged.results else Result(row)
            self._rows[version][row.workload] = stored_run(result, merged, project)
        return self._rows[version]


def search(versions: Sequence[Candidate], ladder: Ladder, *, scan: bool = False) -> Bisection:
    """Finds the first version that shows the last one's symptom."""
    first, last = versions[0], len(versions) - 1
    not_good = _why_not_good(ladder.results(first))
    if not_good and not scan:
        rung = Rung(first.label, "not judged", not_good, ladder.results(first))
        return Bisection(ladder=[rung], problem=f"{first.label} is not good: {not_good}")
    sought = _regressions(ladder.verdicts(first, versions[last]))
    rungs: dict[int, Rung] = {}

    def judgement_at(position: int, left: int = 0) -> Judgement:
        if position not in rungs:
            version = versions[position]
            showing = _showing(ladder.verdicts(first, version), sought)
            if position == 0:  # it is what the others are held to
                showing = Showing("not judged", not_good) if not_good else Showing("good")
            rungs[position] = Rung(version.label, showing.judgement, showing.why, ladder.results(version))
        return rungs[position].judgement

    low, high = 0, last
    judged = [judgement_at(position) for position in (range(len(versions)) if scan else (0, last))]
    if scan:
        high = judged.index("bad") if "bad" in judged else last
        low = max((position for position in range(high) if judged[position] == "good"), default=0)
    elif sought:
        low, high = narrow(low, high, judgement_at)
    climbed = [rungs[position] for position in sorted(rungs)]
    if not_good:
        return Bisection(ladder=climbed, problem=f"{first.label} is not good: {not_good}")
    if not sought:
        why = climbed[-1].why or "it shows no regression"
        return Bisection(ladder=climbed, problem=f"{versions[last].label} is not bad: {why}")
    return Bisection(versions[high].label, versions[low].label, climbed)


def _why_not_good(results: Sequence[Result]) -> str:
    """A suite may well have tests that fail all along."""
    for result in results:
        if result.row.status == "error" or (result.row.status != "passed" and not result.items):
            return f"{result.row.status}: {result.row.error}"
    return ""


def _regressions(verdicts: Sequence[Verdict]) -> list[Finding]:
    """A failure outranks the break counts that came with it."""
    findings = [finding for verdict in verdicts for finding in verdict.findings]
    regressions = [one for one in findings if one.level == "no-go" and one.symptom and not one.already_there]
    return [finding for finding in regressions if finding.symptom[0] == "failed"] or regressions


def _showing(verdicts: Sequence[Verdict], sought: Sequence[Finding]) -> Showing:
    """A version is bad if it shows any of them, and good only if it is free of all."""
    by_workload = {verdict.pairs[0].key.workload: verdict for verdict in verdicts}
    showings = []
    for finding in sought:
        verdict = by_workload.get(finding.key.workload if finding.key else "")
        showings.append(shows(verdict, finding) if verdict else Showing("not judged", "a workload did not run"))
    if not sought:
        showings = [Showing("not judged", verdict.ranked[0].text) for verdict in verdicts if verdict.outcome != "go"]
    order = ("bad", "not judged", "good")
    return min(showings, key=lambda showing: order.index(showing.judgement), default=Showing("good"))
