"""The rules that `compare`, `check` and `bisect` share."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from zeromatrix.base.errors import Exit
from zeromatrix.base.text import counted
from zeromatrix.model.records import Break, Key, Result, Row

Level = Literal["no-go", "could-not-tell", "gain", "change"]
SETTINGS = ("ranks", "backend", "dtype", "steps")
WORKING = ("passed", "built")


class Place(NamedTuple):
    """Without a line or a reason, so that a break that only moved or was reworded is not new."""

    owner: str
    file: str
    function: str


@dataclass(frozen=True)
class Facts:
    """What the rules need of one row: all that a baseline keeps."""

    row: Row
    numerics: bool = False
    places: dict[Place, int] = field(default_factory=dict)
    items: dict[str, str] = field(default_factory=dict)
    detail: Result | None = None

    @classmethod
    def of(cls, result: Result) -> "Facts":
        lines = {(_place(found), found.line) for found in result.breaks if found.kind != "recompile"}
        return cls(
            result.row,
            numerics=result.row.weight_error is not None,
            places=dict(Counter(place for place, _ in sorted(lines))),
            items={item.name: item.status for item in result.items},
            detail=result,
        )

    def breaks_at(self, place: Place) -> list[Break]:
        breaks = self.detail.breaks if self.detail else ()
        by_line = {
            found.line: found for found in reversed(breaks) if _place(found) == place and found.kind != "recompile"
        }
        return [by_line[line] for line in sorted(by_line)]


def _place(found: Break) -> Place:
    return Place(found.owner, found.file, found.function)


@dataclass(frozen=True)
class Finding:
    level: Level
    key: Key | None
    text: str
    # Equal for the same fault in two versions; bisect looks for it.
    symptom: tuple[str, ...] = ()
    breaks: Sequence[Break] = ()


@dataclass(frozen=True)
class Pair:
    key: Key
    old: Facts | None
    new: Facts | None


@dataclass(frozen=True)
class Verdict:
    pairs: Sequence[Pair]
    findings: Sequence[Finding]

    @property
    def outcome(self) -> str:
        levels = {finding.level for finding in self.findings}
        return next((level for level in ("no-go", "could-not-tell") if level in levels), "go")

    @property
    def exit_code(self) -> Exit:
        return {"go": Exit.PASSED, "no-go": Exit.FAILED, "could-not-tell": Exit.UNKNOWN}[self.outcome]


def judge(pairs: Sequence[Pair], names: tuple[str, str] = ("OLD", "NEW"), doubts: Sequence[object] = ()) -> Verdict:
    findings = [finding for pair in pairs for finding in _pair(pair, names)]
    findings += [Finding("could-not-tell", None, str(doubt)) for doubt in doubts]
    if not pairs:
        findings.append(Finding("could-not-tell", None, "there is no result to compare"))
    return Verdict(pairs, findings)


def failure_symptom(row: Row) -> tuple[str, ...]:
    if row.phase == "numerics":
        return ("failed", row.phase)
    # Line numbers, sizes and versions differ between releases with the same fault.
    return (
        "failed",
        row.phase,
        re.sub(r"\(?/\S+|0x[0-9a-f]+|[\d.]*\d", "", row.error.removeprefix("rank ")).lstrip(": "),
    )


def _pair(pair: Pair, names: tuple[str, str]) -> Iterator[Finding]:
    key, old, new = pair.key, pair.old, pair.new
    usable = True
    for name, side in zip(names, (old, new), strict=True):
        if side is None or side.row.status in ("skipped", "error"):
            usable = False
            why = f"has an error: {side.row.error}" if side and side.row.status == "error" else "has no result"
            yield Finding("could-not-tell", key, f"{name} {why}")
    before = old.row.status if old else None
    if new and (new.row.status == "failed" or (new.row.status == "xfailed" and before == "passed")):
        how = {"passed": "newly fails", "failed": "still fails"}.get(before or "", "fails")
        where = f" in {new.row.phase}" if new.row.phase else ""
        # A suite that ran has its symptoms in its items.
        yield Finding("no-go", key, f"{how}{where}: {new.row.error}", failure_symptom(new.row) if where else ())
    if old is None or new is None:
        return
    if before in ("failed", "xfailed") and new.row.status == "passed":
        yield Finding("gain", key, f"fixed{f'; it failed with {old.row.error}' if old.row.error else ''}")
    elif new.row.status == "xfailed" and before != "passed":
        yield Finding("change", key, f"a known failure: {new.row.error}")
    decides = old.row.accelerator == new.row.accelerator
    if old.items and new.items:
        yield from _items(key, old, new, decides)
    if not usable:
        return
    if decides:
        for setting in SETTINGS:
            if (was := getattr(old.row, setting)) != (now := getattr(new.row, setting)):
                yield Finding("could-not-tell", key, f"the two differ in {setting}: {was} and {now}")
    if old.numerics and not new.numerics and new.row.status == "passed":
        yield Finding("could-not-tell" if decides else "change", key, f"{names[1]} ran without the numerics check")
    if old.row.breaks is not None and new.row.breaks is not None:
        yield from _breaks(key, old, new, "no-go" if decides else "change")


def _breaks(key: Key, old: Facts, new: Facts, worse: Level) -> Iterator[Finding]:
    was, now = old.row.breaks or 0, new.row.breaks or 0
    if now > was:
        yield Finding(worse, key, f"breaks rose from {was} to {now}", ("breaks",))
    elif now < was:
        yield Finding("gain", key, f"breaks fell from {was} to {now}")
    if old.row.settled and not new.row.settled:
        yield Finding(worse, key, "no longer settles: Dynamo was still tracing in the last 3 steps", ("settled",))
    elif new.row.settled and not old.row.settled:
        yield Finding("gain", key, "now settles")
    for place in sorted(old.places.keys() | new.places.keys()):
        was, now = old.places.get(place, 0), new.places.get(place, 0)
        if was == now:
            continue
        more, fewer = (new, old) if now > was else (old, new)
        unchanged = {found.source for found in fewer.breaks_at(place)}
        lines = [found for found in more.breaks_at(place) if found.source not in unchanged] or more.breaks_at(place)
        where = "; ".join(f"{found.file}:{found.line}: {found.reason}" for found in lines) or place.file
        change = f"{counted(abs(now - was), 'break')} {'appeared' if now > was else 'vanished'}"
        text = f"{change} in {place.function} ({place.owner}): {where}"
        if place.owner != "user":
            yield Finding("change", key, text)
        elif now > was:
            yield Finding(worse, key, text, ("place", *place), lines)
        else:
            yield Finding("gain", key, text)


def _items(key: Key, old: Facts, new: Facts, decides: bool) -> Iterator[Finding]:
    errors = {item.name: item.error for item in (new.detail.items if new.detail else ())}
    for name in sorted(old.items.keys() | new.items.keys()):
        was, now = old.items.get(name), new.items.get(name)
        if was == now or (was is None and now != "failed"):
            continue
        text = f"{name} went from {was or 'absent'} to {now}{f': {errors[name]}' if errors.get(name) else ''}"
        if now is None:
            # A suite that stopped early has not lost the tests that it didn't reach.
            if not new.row.phase:
                yield Finding("change", key, f"{name} vanished; it was {was}")
        elif now == "failed" or (was in WORKING and now in ("xfailed", "incompatible") and decides):
            yield Finding("no-go", key, text, ("item", name))
        else:
            yield Finding("gain" if now in WORKING and was != "skipped" else "change", key, text)
