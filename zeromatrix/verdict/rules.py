"""The rules that `compare`, `check` and `bisect` share."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from zeromatrix.base.errors import Exit
from zeromatrix.matrix.schema import TOLERANCES
from zeromatrix.model.records import Key, Result
from zeromatrix.verdict import compiling, features
from zeromatrix.verdict.facts import SETTINGS, Facts, Finding

WORKING = ("passed", "built")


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
    def results(self) -> list[Result]:
        """Those of the new side."""
        return [pair.new.detail for pair in self.pairs if pair.new and pair.new.detail]

    @property
    def exit_code(self) -> Exit:
        return {"go": Exit.PASSED, "no-go": Exit.FAILED, "could-not-tell": Exit.UNKNOWN}[self.outcome]


def judge(pairs: Sequence[Pair], names: tuple[str, str] = ("OLD", "NEW"), doubts: Sequence[object] = ()) -> Verdict:
    findings = [finding for pair in pairs for finding in _pair(pair, names)]
    findings += [Finding("could-not-tell", None, str(doubt)) for doubt in doubts]
    if not pairs:
        findings.append(Finding("could-not-tell", None, "there is no result to compare"))
    return Verdict(pairs, findings)


def _failure_symptom(failed: Facts) -> tuple[str, ...]:
    row = failed.row
    check = next((name for name, status in failed.checks.items() if status == row.status), "")
    if row.phase in ("numerics", "checkpoint") or check == "leak":  # a wrong figure, whatever its size
        return ("failed", row.phase, check)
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
        yield Finding("no-go", key, f"{how}{where}: {new.row.error}", _failure_symptom(new) if where else ())
    if old is None or new is None:
        return
    if before in ("failed", "xfailed") and new.row.status == "passed":
        yield Finding("gain", key, f"fixed{f'; it failed with {old.row.error}' if old.row.error else ''}")
    elif new.row.status == "xfailed" and before != "passed":
        yield Finding("change", key, f"a known failure: {new.row.error}")
    decides = old.row.accelerator == new.row.accelerator
    if old.items and new.items:
        yield from (features.findings if key.column == "features" else _items)(key, old, new, decides)
    if not usable:
        return
    if decides:
        for setting in SETTINGS:
            if (was := getattr(old.row, setting)) != (now := getattr(new.row, setting)):
                yield Finding("could-not-tell", key, f"the two differ in {setting}: {was} and {now}")
    yield from _checks(key, old, new, names[1], decides)
    yield from _commits(key, old, new)
    yield from compiling.findings(key, old, new, "no-go" if decides else "change")


def _checks(key: Key, old: Facts, new: Facts, name: str, decides: bool) -> Iterator[Finding]:
    details = {check.name: check.detail for check in (new.detail.checks if new.detail else ())}
    for check, was in old.checks.items():
        now = new.checks.get(check)
        if now is None and (new.row.status == "passed" or (was, new.row.status) == ("passed", "xfailed")):
            why = f": {details[check]}" if details.get(check) else ""
            yield Finding("could-not-tell" if decides else "change", key, f"{name} ran without the {check} check{why}")
        elif (was, now) == ("passed", "xfailed") and old.row.status != "passed":
            yield Finding("no-go", key, f"newly fails the {check} check: {details.get(check)}", ("check", check))
    before, now_allowed = old.row.tolerance or TOLERANCES.get(old.row.dtype), new.row.tolerance
    if "numerics" in new.checks and before and now_allowed and now_allowed > before:
        origin = f"rose from {before:g}" if old.row.tolerance else f"is above the default of {before:g}, set"
        figure = "" if new.row.weight_error is None else f"; the weight error is {new.row.weight_error:.2g}"
        yield Finding("change", key, f"the tolerance {origin} to {now_allowed:g}{figure}")


def _commits(key: Key, old: Facts, new: Facts) -> Iterator[Finding]:
    branches = {each.name for each in (new.detail.inputs if new.detail else ()) if each.kind == "branch"}
    for name, commit in new.commits.items():
        if old.commits.get(name, commit) != commit:
            yield Finding("change", key, f"the git ref {name} moved from {old.commits[name][:10]} to {commit[:10]}")
        elif name in branches:
            yield Finding("change", key, f"the branch {name} was measured at {commit[:10]}, and may have moved since")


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
