"""What only a resumed run can get wrong, or may do otherwise."""

from collections.abc import Iterator

import numpy as np

from zeromatrix.base.text import counted
from zeromatrix.comparison import start
from zeromatrix.comparison.matching import trained_on_both, trained_rows
from zeromatrix.comparison.samples import OtherInput
from zeromatrix.comparison.statements import Caveat, Difference, Link, Position
from zeromatrix.comparison.trace import EngineTrace, Trace, percent, rounding

OTHER_DRAWS = (
    "the resumed run draws other random numbers than the unbroken one, so the resume is valid but not exact. "
    "Save the generators' states to make it exact"
)


def unloaded_weights(old: EngineTrace, new: EngineTrace) -> Iterator[Difference]:
    """`old` begins at the step at which `new` is resumed. A weight that isn't trained must be as it was at first."""
    frozen = {tensor.name for tensor in new.header.tensors if not (tensor.trained or tensor.is_buffer)}
    wrong = {tensor.name: tensor.distance for tensor in start.unequal_in_training(old, new) if tensor.name in frozen}
    if "weights" in old.tables and "weights" in new.tables:
        rows = trained_rows(old), trained_rows(new)
        for match in (match for match in trained_on_both(old, new) if not match.is_fused):
            was, now = old.tables["weights"][0, rows[0][match.old[0]]], new.tables["weights"][0, rows[1][match.new[0]]]
            distance = float(np.linalg.norm(now - was) / np.linalg.norm([was, now], axis=1).max(initial=1e-30))
            if distance > rounding(old.header.tensors[match.old[0]].dtype, new.header.tensors[match.new[0]].dtype):
                wrong[match.name] = distance
    if wrong:
        name = max(wrong, key=lambda name: wrong[name])
        more = f", and so are {counted(len(wrong) - 1, 'more weight')}" if len(wrong) > 1 else ""
        text = f"the weight {name} was not loaded as it was saved: it is off by {percent(wrong[name])}{more}"
        yield Difference("start", name, Position(new.first_step, Link.INPUT), text, wrong[name])


def excuse_for(other: OtherInput, old: Trace, new: Trace, resumed_after: int) -> Caveat | None:
    """Another order inside an epoch repeats some samples and skips others, and has no excuse."""
    marks = old.header.index_marks[resumed_after:], new.header.index_marks
    count = min(map(len, marks))
    if count and all(marks[0][:count]) and marks[0][:count] == marks[1][:count] and not other.is_reordered:
        return Caveat(f"with the same samples, their input {other.name} differs, as if {OTHER_DRAWS}", other.position)
    plan = old.header.trainer
    epoch_ends = list(old.header.epoch_ends)
    if plan and not plan.resumes_inside_epochs:  # its epochs may have been cut short of the loader's end
        epoch_ends.append(resumed_after)
    if other.step - 1 in epoch_ends and not (plan and plan.promises_order):
        text = (
            f"from step {other.step} on, where an epoch begins, the resumed run has its samples in another order. "
            "No sample is lost, but the resume is not exact"
        )
        return Caveat(text, other.position)
    return None
