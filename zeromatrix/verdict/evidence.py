"""Whether a row has a result at all, and why not."""

from collections.abc import Iterator

from zeromatrix.model.reasons import Reason
from zeromatrix.model.records import Row
from zeromatrix.verdict.facts import Facts, Finding, Pair

Names = tuple[str, str]


def why_stopped(row: Row) -> Reason:
    return Reason(row.cause) if row.cause else Reason.NO_RESULT


def missing_results(pair: Pair, names: Names) -> Iterator[Finding]:
    for name, side in zip(names, (pair.old, pair.new), strict=True):
        if side is None:
            yield Finding("could-not-tell", pair.key, f"{name} has no result", reason=Reason.NO_RESULT)
        elif side.row.status in ("skipped", "error"):
            lack = "has an error" if side.row.status == "error" else "has no result"
            text = ": ".join(filter(None, [f"{name} {lack}", side.row.error]))
            yield Finding("could-not-tell", pair.key, text, reason=why_stopped(side.row))


def is_known_crash(pair: Pair) -> bool:
    """The user has listed it, and it is the same on both sides."""
    return all(side and side.row.status == "xfailed" and not has_trained(side) for side in (pair.old, pair.new))


def has_trained(side: Facts) -> bool:
    if side.detail is None:
        return True
    if side.row.optimizer_steps is None:  # a suite has no steps, and neither has a row of format 1
        return side.row.status == "passed" or side.row.weight_error is not None
    return bool(side.detail.steps)
