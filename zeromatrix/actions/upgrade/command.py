"""Runs both sides, judges them, and searches on no-go."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp

from zeromatrix.actions import faults
from zeromatrix.actions.run_maker import RunMaker, command_runs
from zeromatrix.actions.sides.naming import ProjectStack, sides
from zeromatrix.actions.sides.planning import Planner, reuse_note
from zeromatrix.actions.sides.request import Request, present_project
from zeromatrix.actions.upgrade import edits, remedy
from zeromatrix.actions.upgrade.mixing import Resolved, build
from zeromatrix.actions.upgrade.search import search
from zeromatrix.actions.upgrade.timing import timed_verdict
from zeromatrix.base.errors import CouldNotTell, StackFault, Unavailable, UsageError
from zeromatrix.base.secrets import mask_addresses
from zeromatrix.base.text import counted
from zeromatrix.cells.project import Project
from zeromatrix.experiments.runs import Runs
from zeromatrix.experiments.spec import Measured, RunSpec, Side
from zeromatrix.experiments.upgrade import Upgrade
from zeromatrix.matrix.schema import Gates
from zeromatrix.pages.answers import files
from zeromatrix.pages.terminal import Terminal
from zeromatrix.protocol.state import COMMAND_NOTE, RANKS_NOTE
from zeromatrix.verdict.answer import Answer, SearchResult, changes
from zeromatrix.verdict.facts import Unchecked
from zeromatrix.verdict.verdict import joined

DEFAULT_GATES = Gates(breaks="user", memory=1.1)


@dataclass(frozen=True, kw_only=True)
class UpgradeRequest(Request):
    old: str
    # None for OLD with what is added, and all else as it is there.
    new: str | None
    # Empty if NEW has OLD's command.
    new_script: Sequence[str] = ()
    search: bool = True


def upgrade(
    request: UpgradeRequest, project: Project, terminal: Terminal, before_search: Callable[[Answer], None]
) -> Answer:
    """`before_search` gets the verdict as soon as there is one, if a search for the culprit follows."""
    maker = RunMaker(terminal)
    with command_runs(maker, resume=request.resume, hastens_products=True) as (runs, scratch):
        upgrades, limits = _planned(request, project, scratch, runs, maker)
        verdicts = []
        for number, one in enumerate(upgrades, 1):
            runs.left = len(upgrades) - number
            verdict = timed_verdict(one, one.new_side, terminal, explains=True)
            verdicts.append(remedy.explained(verdict, one, terminal))
        olds = [Resolved(one.old, one.old.packages) for one in upgrades]
        news = [one.measured(one.new_side) for one in upgrades]
        packages = {
            change
            for old, new in zip(olds, news, strict=True)
            if old.versions and new.packages
            for change in changes(old.labels, Resolved(new, new.packages).labels)
        }
        both = [(one.old, new) for one, new in zip(upgrades, news, strict=True)]
        verdict = joined(verdicts).adding([*limits, *_unpinned(olds), *reuse_note(runs), *_of_the_command(news)])
        answer = Answer(
            old=mask_addresses(request.old),
            new=mask_addresses(_new_name(request)),
            verdict=verdict,
            packages=sorted(packages),
            search=SearchResult(state="running" if request.search else "off"),
            known_faults=faults.of_upgrade([one.old for one in upgrades], news),
            arguments=list(dict.fromkeys(edit for old, new in both for edit in edits.arguments(old, new))),
            files=sorted({name for old, new in both for name in edits.files(old, new)}),
        )
        if not (request.search and verdict.outcome == "no-go"):
            return answer
        before_search(answer)
        return replace(answer, search=search(upgrades, news, verdict, terminal))


def _new_name(request: UpgradeRequest) -> str:
    command = ["the new command"] if request.new_script else []
    return " with ".join([request.new or request.old, *request.added, *command])


def _planned(
    request: UpgradeRequest, project: Project, scratch: Path, runs: Runs, maker: RunMaker
) -> tuple[list[Upgrade], list[Unchecked]]:
    """An upgrade for each stage and workload, and what they leave unchecked."""

    def old_run(sides: Sequence[Side]) -> RunSpec:
        return RunSpec(sides[0], saves=all(side.task.can_restart for side in sides))

    def new_side(old: Side, new: Side) -> Side:
        side = new if request.new else _holding_versions_of(old, new, maker.terminal, bumps=bool(request.added))
        maker.resolving.add(side)
        return side

    names = request.old, request.new or request.old
    old_stack, new_stack = sides(request, names, project, scratch)
    if request.new_script:
        new_request = replace(request, script=request.new_script)
        try:
            new_project = present_project(new_request)
        except UsageError as error:
            raise UsageError(f"--new-command: {str(error).removeprefix('after --: ')}") from None
        _, new_stack = sides(new_request, names, new_project, Path(mkdtemp(dir=scratch)))
    files.prepare(project.results, files.UPGRADE)
    runs.left = 1
    stacks = [old_stack] if request.new_script else [old_stack, new_stack]
    upgrades, limits = [], list(_only_in_new(old_stack, new_stack)) if not request.script else []
    for cell in Planner(request, stacks, runs, maker.terminal, name="OLD", first_run=old_run).plan():
        if request.new_script:  # it has a stage and ranks of its own, which only its run can tell

            def following(sides: Sequence[Side], old: Side = cell.sides[0], start: RunSpec = cell.first_run) -> RunSpec:
                return RunSpec(new_side(old, sides[0]), start=start)

            at_its_stage = replace(new_request, stages=[cell.sides[0].task.stage] if request.stages else [])
            (new_cell,) = Planner(
                at_its_stage, [new_stack], runs, maker.terminal, name="NEW", first_run=following
            ).plan()
            assert isinstance(new_cell.first_run.side, Side)
            new = new_cell.first_run.side
        else:
            new = new_side(*cell.sides)
        gates = new.task.gates(DEFAULT_GATES).allowing(request.allowed)
        two_commands = bool(request.new_script)
        upgrades.append(
            Upgrade(old_run=cell.first_run, new_side=new, runs=runs, gates=gates, has_two_commands=two_commands)
        )
        limits += cell.unchecked
    return upgrades, limits


def _only_in_new(old: ProjectStack, new: ProjectStack) -> Iterator[Unchecked]:
    for name in new.project.default_workloads:
        if name not in old.project.matrix.workloads:
            yield Unchecked(None, f"the workload {name}", "OLD doesn't have it")


def _holding_versions_of(old: Side, new: Side, terminal: Terminal, *, bumps: bool) -> Side:
    with suppress(StackFault, CouldNotTell, Unavailable), terminal.progress(str(old.task.stack.id)) as progress:
        versions, stack = build(old, progress).versions, new.task.stack
        added = [package.requirement for step in stack.install_steps for package in step]
        is_met = (not one.location and one.name in versions and one.allows(versions[one.name]) for one in added)
        if bumps and stack.levels[0].environment and all(is_met):  # as with pip, nothing would be installed
            has = f"{added[-1].name} {versions[added[-1].name]}"
            raise UsageError(f"--with changes nothing, as the environment has {has}; name the version to try")
        return Side(new.project, new.task.holding(versions))
    return new  # OLD's own run says why


def _of_the_command(news: Sequence[Measured]) -> Iterator[Unchecked]:
    """How it was cut short, and what its ranks were."""
    for result in (new.result for new in news):
        notes = result.conditions_of("note")
        if said := [notes[topic] for topic in (COMMAND_NOTE, RANKS_NOTE) if topic in notes]:
            yield Unchecked(result.row.key, "the command as you run it", "; ".join(said))


def _unpinned(olds: Sequence[Resolved]) -> Iterator[Unchecked]:
    if unpinned := list(dict.fromkeys(name for old in olds for name in old.unpinned())):
        reason = f"OLD leaves {counted(len(unpinned), 'package')} unpinned, so yours may differ: {', '.join(unpinned)}"
        yield Unchecked(None, "your own versions of some packages", reason)
