"""`compare OLD NEW`: each side is a stack or a cell of the matrix, or a results folder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from zeromatrix.actions.stored_sides import stored_run
from zeromatrix.base.errors import UsageError, suggest
from zeromatrix.cells.project import Project
from zeromatrix.experiments.experiment import Experiment
from zeromatrix.experiments.judge import judge
from zeromatrix.experiments.runs import Runs
from zeromatrix.model.records import Key, Result, StackId
from zeromatrix.protocol.stages import Stage, label
from zeromatrix.store.merge import Merged, as_stored, merge
from zeromatrix.verdict.answer import Answer, Change, changes
from zeromatrix.verdict.check import gated
from zeromatrix.verdict.facts import Facts, Pair
from zeromatrix.verdict.rules import objections
from zeromatrix.verdict.verdict import Verdict, joined


@dataclass(frozen=True)
class StoredRows:
    name: str
    merged: Merged
    results: dict[Key, Result]
    is_folder: bool
    is_cell: bool = False

    @property
    def stacks(self) -> set[StackId]:
        return {key.stack_id for key in self.results}


def compare(
    old: str,
    new: str,
    load: Callable[[], Project],
    runs: Runs,
    *,
    stages: Sequence[Stage] = (),
    workloads: Sequence[str] = (),
    allowed: Sequence[str] = (),
) -> Answer:
    """Judges NEW against OLD. The project is loaded only if a side may be a stack."""

    @cache
    def current() -> tuple[Project, Merged]:
        project = load()
        return project, merge(project)

    sides = _side(old, current), _side(new, current)
    if sides[0].is_cell != sides[1].is_cell:
        raise UsageError("a cell can be compared only with another cell, such as 'cpu-zero3(STACK)'")
    pairs = [
        pair
        for pair in _pairs(*sides)
        if (not stages or pair.key.stage in stages) and (not workloads or pair.key.workload in workloads)
    ]
    if not all(side.is_folder for side in sides):
        pairs = gated(current()[0], pairs)
    project = None if any(side.is_folder for side in sides) else current()[0]
    verdicts = []
    for pair in pairs:
        if pair.old and pair.old.detail and pair.new and pair.new.detail:
            experiment = Experiment(
                reference=stored_run(pair.old.detail, sides[0].merged, project),
                candidate=stored_run(pair.new.detail, sides[1].merged, project),
                names=(old, new),
            )
            verdicts.append(judge(experiment, runs, pair.gates.allowing(allowed)))
        else:
            verdicts.append(Verdict([pair]).adding(objections(pair, (old, new))))
    # As stored, a session whose only run is unreadable has no row that could say so.
    lost = [
        folder
        for side in sides
        for folder in side.merged.unreadable
        if side.is_folder and folder.session not in {"", *(key.session for key in side.results)}
    ]
    verdict = joined(verdicts, [*dict.fromkeys(lost), *_left_out(pairs, stages, workloads)])
    return Answer(old, new, verdict, _packages(pairs, sides[0].merged, sides[1].merged))


def _left_out(pairs: Sequence[Pair], stages: Sequence[Stage], workloads: Sequence[str]) -> list[str]:
    """What was asked for by name, and has no row. The other rows' go doesn't speak for it."""
    absent = [label(stage) for stage in stages if all(pair.key.stage != stage for pair in pairs)]
    absent += [
        f"the workload {workload}" for workload in workloads if all(pair.key.workload != workload for pair in pairs)
    ]
    return [f"neither side has a result for {lack}" for lack in dict.fromkeys(absent)] if pairs else []


def _side(name: str, current: Callable[[], tuple[Project, Merged]]) -> StoredRows:
    if name.startswith((".", "/", "~")):
        return _folder(name)
    try:
        project, merged = current()
    except UsageError:
        if Path(name).is_dir():
            return _folder(name)
        raise
    results = merged.stale_trials | merged.results
    if name.endswith(")"):
        cell = {key: result for key, result in results.items() if key.session == name and not key.is_suite}
        if not cell:
            cells = dict.fromkeys(key.session for key in results if not key.is_suite)
            raise UsageError(f"{name!r} is no cell{suggest(name, cells)}")
        return StoredRows(name, merged, cell, is_folder=False, is_cell=True)
    # A trial that has not run yet is a stack without results, not a misspelling.
    base = name.partition("+")[0]
    matches = [
        StackId(stack.id.accelerator, stack.name + name.removeprefix(base))
        for stack in project.stacks
        if base in (stack.name, str(stack.id))
    ]
    # Two accelerators may have a stack of one name. Then the one that has run is meant.
    measured = {result.row.base_key.stack_id for result in merged.results.values() if result.row.run}
    matches = [match for match in matches if match._replace(name=match.name.partition("+")[0]) in measured] or matches
    options = list(map(str, matches)) + ([f"./{name}"] if (Path(name) / "runs").is_dir() else [])
    if len(options) > 1:
        raise UsageError(f"{name!r} is ambiguous; write {' or '.join(options)}")
    if not matches:
        if Path(name).is_dir():
            return _folder(name)
        hint = suggest(name.rpartition("/")[2], (stack.name for stack in project.stacks))
        raise UsageError(f"{name!r} is neither a stack nor a folder{hint}")
    return StoredRows(
        name, merged, {key: result for key, result in results.items() if key.stack_id == matches[0]}, False
    )


def _folder(name: str) -> StoredRows:
    folder = Path(name).expanduser().resolve()
    if not folder.is_dir():
        raise UsageError(f"{name}: no such folder")
    merged = as_stored(folder)
    return StoredRows(
        name, merged, {key: result for key, result in merged.results.items() if not result.row.trial}, True
    )


def _pairs(old: StoredRows, new: StoredRows) -> list[Pair]:
    sides = [old.results, new.results]
    by_whole_key = old.is_folder and new.is_folder and max(len(old.stacks), len(new.stacks)) > 1
    for position, (side, other) in enumerate(((old, new), (new, old))):
        if len(side.stacks) > 1 and not other.is_folder:
            if not side.stacks & other.stacks:
                raise UsageError(f"{side.name} holds several stacks, and none is {other.name}")
            sides[position] = {key: result for key, result in side.results.items() if key.stack_id in other.stacks}

    def pairing_name(key: Key) -> object:
        if by_whole_key:
            return key
        return key.workload if old.is_cell else key.slot

    # A suite counts once either side has run it.
    olds, news = (
        {
            pairing_name(key): result
            for key, result in results.items()
            if not key.is_suite or result.row.status != "skipped"
        }
        for results in sides
    )
    pairs = [
        Pair(
            (news.get(name) or olds[name]).row.key,
            Facts.of(olds[name]) if name in olds else None,
            Facts.of(news[name]) if name in news else None,
        )
        for name in olds | news
    ]
    return sorted(pairs, key=lambda pair: pair.key.order if by_whole_key else pair.key.slot)


def _packages(pairs: Sequence[Pair], old: Merged, new: Merged) -> list[Change]:
    differing = set()
    for pair in pairs:
        if pair.old and pair.new:
            was, now = (
                merged.environment(side.row).get("packages") for merged, side in ((old, pair.old), (new, pair.new))
            )
            if was and now:
                differing |= set(changes(was, now))
    return sorted(differing)
