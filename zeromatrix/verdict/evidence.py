"""What go needs. The other rules can only object; a row is go when all of this was measured too."""

from collections.abc import Iterator

from zeromatrix.comparison.compare import Comparison
from zeromatrix.kinds.checks import TURNED_OFF
from zeromatrix.protocol.checks import UNKNOWN_RULE
from zeromatrix.verdict.facts import Facts, Pair

Names = tuple[str, str]


def missing_results(pair: Pair, names: Names) -> Iterator[str]:
    for name, side in zip(names, (pair.old, pair.new), strict=True):
        if side is None or side.row.status in ("skipped", "error"):
            cause = side.row.error if side else ""
            why = f"has an error: {cause}" if side and side.row.status == "error" else "has no result"
            yield f"{name} {why}{f': {cause}' if cause and cause not in why else ''}"


def lacking(pair: Pair, comparison: Comparison | None, names: Names) -> str:
    """The first piece of evidence that two results lack for the training to be go; empty if they have it all."""
    assert pair.old is not None and pair.new is not None
    if pair.key.is_suite or pair.old.detail is None or is_known_crash(pair):
        return ""  # a suite's items are its evidence, and a baseline is what the user has accepted
    sides = list(zip(names, (pair.old, pair.new), strict=True))
    for name, side in sides:
        if not has_trained(side):
            return f"{name} didn't train, so nothing was compared: {side.row.error or 'it has no steps'}"
    if any(is_format_1(side) for _, side in sides):
        return ""  # such a row was held to plain torch, which its status says
    for name, side in sides:
        if reason := _why_unaudited(side):
            return f"the steps of {name} were not judged, as {reason}"
    if comparison is None:
        return "the two were not compared" if pair.same_cell else ""
    return "" if comparison.evidence else "the comparison of the two did not come to an end"


def is_known_crash(pair: Pair) -> bool:
    """The user has listed it, and it is the same on both sides."""
    return all(side and side.row.status == "xfailed" and not has_trained(side) for side in (pair.old, pair.new))


def is_format_1(side: Facts) -> bool:
    """Such a row has no steps, whether it trained or not."""
    return side.row.optimizer_steps is None


def has_trained(side: Facts) -> bool:
    row = side.row
    if side.detail is None:
        return True
    return row.status == "passed" or row.weight_error is not None if is_format_1(side) else bool(side.detail.steps)


def _why_unaudited(side: Facts) -> str:
    """A module's `numerics` trains it against plain torch, which shows what the audit would."""
    reasons = {each.name: each.detail for each in (side.detail.checks if side.detail else ())}
    for name in () if "numerics" in side.checks else ("gradients", "update"):
        reason = reasons.get(name, "it didn't run")
        # An optimizer that the probe doesn't know has its updates held to OLD's instead.
        if name not in side.checks and reason != TURNED_OFF and UNKNOWN_RULE not in reason:
            return f"`{name}` was skipped: {reason}; to go without, set `checks: {{{name}: false}}` in matrix.yaml"
    return ""
