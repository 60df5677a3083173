"""The rule on OLD's checkpoint: NEW must resume it to the same state."""

from collections.abc import Iterator

from zeromatrix.kinds.conditions import CHECKPOINT, CHECKPOINT_DETAIL
from zeromatrix.model.records import Result
from zeromatrix.verdict.facts import Finding, Pair, Unchecked

WHAT = "resuming OLD's checkpoint"


def findings(pair: Pair, old: Result, new: Result) -> Iterator[Finding | Unchecked]:
    if not pair.in_upgrade:
        yield Unchecked(pair.key, WHAT, "only `upgrade` tries it")
        return
    handed = new.conditions_of("handover")
    status, detail = handed.get(CHECKPOINT), handed.get(CHECKPOINT_DETAIL, "")
    resumes = [next((each for each in side.checks if each.name == "resume"), None) for side in (old, new)]
    if status == "passed":
        return
    if resumes[0] and resumes[0].status != "passed":
        why = resumes[0].detail if resumes[0].status == "skipped" else "OLD can't resume it either"
        yield Unchecked(pair.key, WHAT, why)
    elif status == "failed":
        yield Finding("no-go", pair.key, f"NEW can't resume OLD's checkpoint: {detail}", (WHAT,), part="checkpoints")
    else:
        why = detail or (resumes[1] and resumes[1].detail) or "the run stopped before it"
        yield Finding("could-not-tell", pair.key, f"{WHAT} was not tried to its end: {why}", part="checkpoints")
