"""Puts an attempt into sentences: what differs, which side is the odd one out, and what that does to the weights."""

import re
from collections.abc import Iterator
from typing import Literal

from zeromatrix.axes.axis import OwnRun
from zeromatrix.axes.splits import PLACEHOLDERS
from zeromatrix.comparison.statements import Difference
from zeromatrix.comparison.trace import percent
from zeromatrix.experiments.attempt import Attempt, AxisResult
from zeromatrix.model.differences import COMPUTED_KINDS, SURROUNDING_KINDS
from zeromatrix.model.reasons import Reason
from zeromatrix.protocol.changes import RESUMED

# A comparison calls its sides so. A tensor may have such a word inside its name.
ROLES = re.compile(r"(?<![\w.])(OLD|NEW)(?!\w|\.\w)")
YOURS = "your run"
STATUSES: dict[str, Literal["passed", "failed", "error"]] = {
    "go": "passed",
    "no-go": "failed",
    "could-not-tell": "error",
}


def described(axis: str, attempt: Attempt, own_run: OwnRun) -> AxisResult:
    variant, comparison = attempt.variant, attempt.verdict.comparison
    if RESUMED in variant.changes:
        sides = variant.description, variant.name
    else:
        sides = (variant.name, YOURS) if variant.is_reference else (YOURS, variant.name)
    if attempt.outcome == "could-not-tell":
        text = _doubt(attempt, own_run)
    else:
        said = _agreement(attempt) if attempt.outcome == "go" else _fault(axis, attempt)
        remarks = [remark.text for remark in comparison.remarks]
        remarks += [f"allowed: {allowed.kind} differs: in NEW, {allowed.text}" for allowed in comparison.allowed]
        text = " ".join(map(sentence, [*said, *remarks, *attempt.remarks]))
    text = named(text, *sides)
    return AxisResult(
        status="warning" if attempt.reason is Reason.WARNING else STATUSES[attempt.outcome],
        detail=re.sub(r"(^|\. )(your|the) ", lambda start: f"{start[1]}{start[2].capitalize()} ", text),
        reason=attempt.reason,
        difference=attempt.difference,
        against=variant.changes,
        comparison=comparison,
        sides=sides,
        at_fault=_at_fault(attempt),
    )


def named(text: str, old: str, new: str) -> str:
    return ROLES.sub(lambda role: old if role[1] == "OLD" else new, text)


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:].rstrip('.')}."


def _doubt(attempt: Attempt, own_run: OwnRun) -> str:
    if attempt.is_unsure:
        return f"NEW differs, but {attempt.variant.why_unsure}"
    text = attempt.verdict.ranked[0].text
    if attempt.reason in (Reason.OTHER_SAMPLES, Reason.OTHER_LENGTH) and attempt.variant.changes.is_split:
        return f"{text}; {'shard one global sample order' if own_run.has_handle else PLACEHOLDERS}"
    return text


def _agreement(attempt: Attempt) -> Iterator[str]:
    comparison = attempt.verdict.comparison
    if warnings := [warning.text for warning in attempt.verdict.warnings]:
        yield from (f"{attempt.lead} {warnings[0]}", *warnings[1:], f"apart from that, {comparison.evidence}")
    else:
        yield f"{attempt.lead} it is the same training as {attempt.variant.description}: {comparison.evidence}"
    for limit in comparison.not_compared:
        if not limit.is_beyond_reach:  # the row says that once, for all its axes
            yield f"not compared: {limit.what}: {limit.reason}"


def _fault(axis: str, attempt: Attempt) -> Iterator[str]:
    first, gradient = attempt.difference, attempt.verdict.comparison.gaps.get("gradient")
    lead, other = attempt.lead, attempt.variant.description
    if first is None:
        yield f"{lead} {attempt.verdict.ranked[0].text}"
        return
    if RESUMED in attempt.variant.changes and first.kind in ("start", "state"):
        yield from (f"{lead} {first.text}", _consequence(first, attempt))
        return
    if attempt.reason is Reason.ONLY_THE_LOG:
        yield f"{lead} your logged loss differs from {other}"
    elif gradient and gradient.differs and first.kind in COMPUTED_KINDS:
        explained = f"; rounding explains {percent(gradient.noise)}" if gradient.noise else ""
        yield f"{lead} your gradient differs by {percent(gradient.figure)} from {other}{explained}"
    else:
        yield f"{lead} your {'samples differ' if first.kind == 'data' else 'run differs'} from {other}"
    yield f"the first difference is in `{first.kind}`: in NEW, {first.text}"
    yield _at_fault(attempt)
    yield _consequence(first, attempt)
    if axis in ("accumulation", "ranks") and attempt.reason is not Reason.ONLY_THE_LOG:
        yield (
            "that may be intended, as with a learning rate that scales with the ranks; "
            f"to record it, add `{{axis: {axis}, reason: WHY}}` to `known_failures` in matrix.yaml"
        )


def _at_fault(attempt: Attempt) -> str:
    if not attempt.why_odd:
        return "no third run says which of the two is correct"
    odd = "the resumed run" if RESUMED in attempt.variant.changes else YOURS
    return f"{odd} is the odd one out, as {attempt.why_odd}"


def _consequence(first: Difference, attempt: Attempt) -> str:
    gradient, update = map(attempt.verdict.comparison.gaps.get, ("gradient", "update"))
    if first.kind in SURROUNDING_KINDS:
        return "the trained weights agree"
    if first.is_dormant:
        return "the weights are affected only if a later step gives it a gradient"
    if attempt.reason is not Reason.ONLY_THE_LOG and (first.kind not in COMPUTED_KINDS or update is None):
        return "the weights are affected"
    if update and update.differs:
        return f"the weights are affected: the update differs by {percent(update.figure)}"
    if gradient and gradient.differs:
        return "the updates still agree, as the optimizer hides the difference, but they may diverge in later steps"
    return "only the log is affected, as the gradients and the updates agree"


def place_in_epoch(step: int, epoch_steps: int, *, is_shortened: bool) -> str:
    if epoch_steps < 2 or step % epoch_steps == 0:
        return ""
    if step < epoch_steps:
        return ", inside the first epoch"
    cut = f" of data that was cut to {epoch_steps} steps" if is_shortened else ""
    return f", inside the second epoch{cut}"
