"""Puts an attempt into sentences: what differs, which side is the odd one out, and what that does to the weights."""

import re
from collections.abc import Iterator

from zeromatrix.comparison.start import UNMOVED
from zeromatrix.comparison.statements import Difference
from zeromatrix.comparison.trace import percent
from zeromatrix.model.axes import Axis
from zeromatrix.model.differences import COMPUTED_KINDS
from zeromatrix.parity.attempts import Attempt
from zeromatrix.parity.variants import Variant

# A comparison calls its sides so. A tensor may have such a word inside its name.
ROLES = re.compile(r"(?<![\w.])(OLD|NEW)(?!\w|\.\w)")
YOURS = "your run"
ONLY_THE_LOG = "only the log is affected, as the gradients and the updates agree"


def sides(axis: Axis, variant: Variant) -> tuple[str, str]:
    """What stands for OLD and for NEW on this axis."""
    old, new = (variant.name, YOURS) if axis == "compile" else (YOURS, variant.name)
    return variant.description if axis == "restart" else old, new


def named(text: str, old: str, new: str) -> str:
    return ROLES.sub(lambda role: old if role[1] == "OLD" else new, text)


def detail(axis: Axis, lead: str, variant: Variant, found: Attempt, odd_one: str) -> str:
    """`lead` says what the user's run does on this axis, and `odd_one` why a difference is that run's fault."""
    if found.status in ("error", "skipped"):
        text = found.reason
    else:
        said = (
            _agreement(lead, variant, found)
            if found.status == "passed"
            else _fault(axis, lead, variant, found, odd_one)
        )
        remarks = [each.text for each in found.comparison.remarks]
        remarks += [f"allowed: {each.kind} differs: in NEW, {each.text}" for each in found.comparison.allowed]
        text = " ".join(map(sentence, [*said, *remarks]))
    text = named(text, *sides(axis, variant))
    return re.sub(r"(^|\. )(your|the) ", lambda start: f"{start[1]}{start[2].capitalize()} ", text)


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:].rstrip('.')}."


def _agreement(lead: str, variant: Variant, found: Attempt) -> Iterator[str]:
    yield f"{lead} it is the same training as {variant.description}: {found.comparison.evidence}"
    for each in found.comparison.not_compared:
        if not each.is_beyond_reach:  # the row says that once, for all its axes
            yield f"not compared: {each.what}: {each.reason}"


def _fault(axis: Axis, lead: str, variant: Variant, found: Attempt, odd_one: str) -> Iterator[str]:
    first, gradient = found.difference, found.comparison.gaps.get("gradient")
    if first is None:
        yield f"{lead} {found.reason}"
        return
    if gradient and gradient.differs and first.kind in COMPUTED_KINDS:
        explained = f"; rounding explains {percent(gradient.noise)}" if gradient.noise else ""
        yield f"{lead} your gradient differs by {percent(gradient.figure)} from {variant.description}{explained}"
    else:
        what = "logged loss" if found.is_only_logged else "samples" if first.kind == "data" else "run"
        yield f"{lead} your {what} {'differ' if what == 'samples' else 'differs'} from {variant.description}"
    yield f"the first difference is in `{first.kind}`: in NEW, {first.text}"
    yield at_fault(axis, odd_one)
    yield _consequence(first, found)
    if axis in ("accumulation", "ranks") and not found.is_only_logged:
        yield (
            "that may be intended, as with in-batch negatives, or a learning rate that scales with the ranks; "
            f"to record it, add `{{axis: {axis}, reason: WHY}}` to `known_failures` in matrix.yaml"
        )


def at_fault(axis: Axis, odd_one: str) -> str:
    odd = "the resumed run" if axis == "restart" else YOURS
    return f"{odd} is the odd one out, as {odd_one}" if odd_one else "no third run says which of the two is correct"


def _consequence(first: Difference, found: Attempt) -> str:
    gradient, update = map(found.comparison.gaps.get, ("gradient", "update"))
    if found.is_only_logged:
        return ONLY_THE_LOG
    if first.text.endswith(UNMOVED):
        return "the weights are affected only if a later step gives it a gradient"
    if first.kind not in COMPUTED_KINDS or update is None:
        return "the weights are affected"
    if update.differs:
        return f"the weights are affected: the update differs by {percent(update.figure)}"
    if gradient and gradient.differs:
        return (
            "the updates still agree in these steps, as the optimizer hides the difference, but they may diverge later"
        )
    return ONLY_THE_LOG


def place_in_epoch(step: int, epoch_steps: int, is_shortened: bool) -> str:
    if epoch_steps < 2 or step % epoch_steps == 0:
        return ""
    where = f", inside the {'second' if step > epoch_steps else 'first'} epoch"
    return where + (f" of data that was cut to {epoch_steps} steps" if is_shortened and step > epoch_steps else "")
