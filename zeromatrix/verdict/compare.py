"""`compare OLD NEW`: each side is a stack of the matrix, or a results folder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from zeromatrix.base.errors import UsageError, suggest
from zeromatrix.cells.project import Project
from zeromatrix.model.records import Key, Result, Row
from zeromatrix.store.merge import OUT_OF_DATE, Merged, as_stored, merge
from zeromatrix.verdict.rules import Facts, Pair, Verdict, judge


@dataclass(frozen=True)
class Side:
    name: str
    merged: Merged
    results: dict[Key, Result]
    is_folder: bool

    @property
    def stacks(self) -> set[tuple[str, str]]:
        return {key[:2] for key in self.results}


@dataclass(frozen=True)
class Comparison:
    old: str
    new: str
    verdict: Verdict
    # Name, old version, new version; empty where a side lacks the package.
    packages: list[tuple[str, str, str]]


def compare(
    old: str, new: str, load: Callable[[], Project], stages: Sequence[int] = (), workloads: Sequence[str] = ()
) -> Comparison:
    """`load` is called only if a side may be a stack."""

    @cache
    def current() -> tuple[Project, Merged]:
        project = load()
        return project, merge(project)

    sides = _side(old, current), _side(new, current)
    pairs = [
        pair
        for pair in _pairs(*sides)
        if (not stages or pair.key.stage in stages) and (not workloads or pair.key.workload in workloads)
    ]
    doubts: list[object] = []
    for side in sides:
        doubts += side.merged.doubts([result.row for result in side.results.values()])
        # As stored, a session whose only run is unreadable has no row that could say so.
        sessions = {key.session for key in side.results}
        doubts += [lost for lost in side.merged.unreadable if side.is_folder and lost.session not in {"", *sessions}]
    verdict = judge(pairs, (old, new), list(dict.fromkeys(doubts)))
    return Comparison(old, new, verdict, _packages(pairs, sides[0].merged, sides[1].merged))


def _side(name: str, current: Callable[[], tuple[Project, Merged]]) -> Side:
    if name.startswith((".", "/", "~")):
        return _folder(name)
    try:
        project, merged = current()
    except UsageError:
        if Path(name).is_dir():
            return _folder(name)
        raise
    known = dict.fromkeys(
        [
            *((stack.accelerator.name, stack.name) for stack in project.stacks),
            *(key[:2] for key in merged.history if "+" in key.stack),
        ]
    )
    # A trial that has not run yet is a stack without results, not a misspelling.
    base, plus, label = name.partition("+")
    matches = [
        (accelerator, stack + plus + label) for accelerator, stack in known if base in (stack, f"{accelerator}/{stack}")
    ]
    options = [f"{accelerator}/{stack}" for accelerator, stack in matches] + (
        [f"./{name}"] if (Path(name) / "runs").is_dir() else []
    )
    if len(options) > 1:
        raise UsageError(f"{name!r} is ambiguous; write {' or '.join(options)}")
    if not matches:
        if Path(name).is_dir():
            return _folder(name)
        raise UsageError(
            f"{name!r} is neither a stack nor a folder{suggest(name.rpartition('/')[2], (stack for _, stack in known))}"
        )
    stale = {
        key: Result(Row.of(key, "error", error=OUT_OF_DATE)) for key in merged.history if plus and key[:2] == matches[0]
    }
    return Side(
        name, merged, stale | {key: result for key, result in merged.results.items() if key[:2] == matches[0]}, False
    )


def _folder(name: str) -> Side:
    folder = Path(name).expanduser().resolve()
    if not folder.is_dir():
        raise UsageError(f"{name}: no such folder")
    merged = as_stored(folder)
    return Side(name, merged, {key: result for key, result in merged.results.items() if not result.row.trial}, True)


def _pairs(old: Side, new: Side) -> list[Pair]:
    sides = [old.results, new.results]
    by_whole_key = old.is_folder and new.is_folder and max(len(old.stacks), len(new.stacks)) > 1
    for position, (side, other) in enumerate(((old, new), (new, old))):
        if len(side.stacks) > 1 and not other.is_folder:
            if not side.stacks & other.stacks:
                raise UsageError(f"{side.name} holds several stacks, and none is {other.name}")
            sides[position] = {key: result for key, result in side.results.items() if key[:2] in other.stacks}
    # A suite counts once either side has run it.
    olds, news = (
        {
            (key if by_whole_key else key[2:]): result
            for key, result in results.items()
            if key.stage is not None or result.row.status != "skipped"
        }
        for results in sides
    )
    pairs = [
        Pair(
            (news.get(name) or olds[name]).row.key,
            *(Facts.of(side[name]) if name in side else None for side in (olds, news)),
        )
        for name in olds | news
    ]
    return sorted(pairs, key=lambda pair: pair.key.order if by_whole_key else pair.key.order[2:])


def _packages(pairs: Sequence[Pair], old: Merged, new: Merged) -> list[tuple[str, str, str]]:
    changes = set()
    for pair in pairs:
        if pair.old and pair.new:
            was, now = (
                merged.environment(side.row).get("packages") for merged, side in ((old, pair.old), (new, pair.new))
            )
            if was and now:
                changes |= {
                    (name, was.get(name, ""), now.get(name, "")) for name in was | now if was.get(name) != now.get(name)
                }
    return sorted(changes)
