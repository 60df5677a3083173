"""The rules on two rows that need no trace: statuses, checks, items, graph breaks and cost."""

from collections.abc import Iterator

from zeromatrix.matrix.schema import TOLERANCES
from zeromatrix.model.reasons import Reason
from zeromatrix.model.records import PARITY, Key
from zeromatrix.verdict import adaptations, compiling, cost, evidence, failures, features, handover
from zeromatrix.verdict.evidence import Names
from zeromatrix.verdict.facts import SETTINGS, Facts, Finding, Pair, Unchecked

WORKING = ("passed", "built")


def objections(pair: Pair, names: Names) -> Iterator[Finding | Unchecked]:
    key, old, new, decides = pair.key, pair.old, pair.new, pair.same_cell
    missing = list(evidence.missing_results(pair, names))
    yield from missing
    if new:
        yield from failures.findings(key, old, new, names[0])
        yield from failures.warnings(key, old, new, names[0])
    if old is None or new is None:
        return
    if old.items and new.items:
        yield from (features.findings if key.column == "features" else _items)(key, old, new, decides)
    if missing:
        return
    for name, (was, now) in _unlike(pair).items():
        yield Finding("could-not-tell", key, f"the two differ in {name}: {was} and {now}", reason=Reason.UNLIKE)
    yield from _checks(key, old, new, names[1], decides)
    if pair.trained:
        yield from adaptations.hidden_changes(key, *pair.trained)
        yield from adaptations.unchecked(key, *pair.trained)
    yield from _commits(key, old, new)
    yield from compiling.findings(key, old, new, decides, pair.gates.breaks)
    if pair.trained and are_comparable(pair):
        if decides:
            yield from handover.findings(pair, *pair.trained)
            yield from cost.findings(pair, *pair.trained)
        elif pair.has_two_commands:
            yield Unchecked(
                key, "memory", "it is shown and not gated, as the two commands lay the training out otherwise"
            )
    elif new.row.status == "passed" and not key.is_suite:
        why = "the two didn't run alike" if _unlike(pair) else "a side has no trajectory"
        yield Unchecked(key, "trajectory and cost", why if old.detail else "a baseline keeps neither")


def are_comparable(pair: Pair) -> bool:
    """Whether both trained, and were asked to train alike."""
    return bool(pair.trained and not _unlike(pair) and all(side.row.status != "error" for side in pair.trained))


def _unlike(pair: Pair) -> dict[str, tuple[object, object]]:
    """The settings in which two rows differ, and must not."""
    if pair.trained and not adaptations.are_sized_alike(*pair.trained):
        return {"size": ("a small copy", "the real model")}
    if not (pair.old and pair.new) or pair.has_two_commands:
        return {}
    old, new = pair.old.row, pair.new.row
    settings = {name: (getattr(old, name), getattr(new, name)) for name in SETTINGS}
    settings["nodes"] = old.nodes or 1, new.nodes or 1  # an older baseline has no such column
    if not pair.same_cell:
        settings = {"dtype": settings["dtype"]}
    # A script that stopped early has not said which backend and dtype it would have had.
    return {name: (was, now) for name, (was, now) in settings.items() if was != now and "" not in (was, now)}


def _checks(key: Key, old: Facts, new: Facts, name: str, decides: bool) -> Iterator[Finding]:
    details = {check.name: check.detail for check in (new.detail.checks if new.detail else ())}
    for check, was in old.checks.items():
        now = new.checks.get(check)
        if now is None and (new.row.status == "passed" or (was, new.row.status) == ("passed", "xfailed")):
            why = f": {details[check]}" if details.get(check) else ""
            yield Finding(
                "could-not-tell" if decides else "change",
                key,
                f"{name} ran without the {check} check{why}",
                part=failures.part_of(check),
            )
        elif (was, now) == ("passed", "xfailed") and old.row.status != "passed":
            yield Finding(
                "no-go",
                key,
                f"newly fails the `{check}` check: {details.get(check)}",
                ("check", check),
                part=failures.part_of(check),
            )
    before, now_allowed = old.row.tolerance or TOLERANCES.get(old.row.dtype), new.row.tolerance
    if "numerics" in new.checks and before and now_allowed and now_allowed > before:
        origin = f"rose from {before:g}" if old.row.tolerance else f"is above the default of {before:g}, set"
        figure = "" if new.row.weight_error is None else f"; the weight error is {new.row.weight_error:.2g}"
        yield Finding("change", key, f"the tolerance {origin} to {now_allowed:g}{figure}")


def _commits(key: Key, old: Facts, new: Facts) -> Iterator[Finding]:
    branches = {read.name for read in (new.detail.inputs if new.detail else ()) if read.kind == "branch"}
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
        if key.suite == PARITY and was == "passed" and now in (None, "skipped"):
            why = errors.get(name) or "it was left out"
            yield Finding("could-not-tell" if decides else "change", key, f"the axis {name} has not run: {why}")
        elif now is None:
            # A suite that stopped early has not lost the tests that it didn't reach.
            if not new.row.phase:
                yield Finding("change", key, f"{name} vanished; it was {was}")
        elif now == "failed" or (was in WORKING and now in ("xfailed", "incompatible") and decides):
            yield Finding("no-go", key, text, ("item", name))
        else:
            yield Finding("gain" if now in WORKING and was != "skipped" else "change", key, text)
