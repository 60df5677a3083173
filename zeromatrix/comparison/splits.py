"""Two runs that divide each step's samples otherwise: how far they can be compared, and what the rest means."""

from zeromatrix.comparison import samples, series
from zeromatrix.comparison.compare import Comparison
from zeromatrix.comparison.excuses import Excuses
from zeromatrix.comparison.statements import Difference, Doubt, Link, NotCompared, Position
from zeromatrix.comparison.trace import EngineTrace, Trace
from zeromatrix.model.reasons import Reason
from zeromatrix.model.records import Result

OTHER_SAMPLES = Doubt(
    "data",
    "the first step of NEW has different samples, as when the script ignores the split that it is given",
    reason=Reason.OTHER_SAMPLES,
)
# A loader may drop its last batch, and may be read a batch ahead. So an epoch ends up to this many steps earlier.
EPOCH_SLACK = 2


def last_common_step(old: EngineTrace, new: EngineTrace) -> int:
    same = samples.steps_with_same_samples(old, new)
    return min(old.steps, new.steps) if same is None else same


def judge_the_rest(
    comparison: Comparison, results: tuple[Result, Result], traces: tuple[Trace, Trace], excuses: Excuses
) -> None:
    """Adds what it means that the two part, or that one ends early. Only the end of an epoch explains either."""
    old, new = (trace.engines[0] for trace in traces)
    step = last_common_step(old, new) + 1
    position = Position(step, Link.INPUT)
    if step <= min(old.steps, new.steps):
        text = f"from step {step} on the two splits have different samples"
        doubt = Doubt("data", text, position, Reason.OTHER_SAMPLES)
    elif shorter := next(series.lengths(*results), None):
        doubt = Doubt("length", shorter.text, position, Reason.OTHER_LENGTH)
    else:
        return
    assert doubt.kind is not None
    has_ended = [any(step - EPOCH_SLACK <= end <= step for end in trace.header.epoch_ends) for trace in traces]
    plan = traces[0].header.trainer
    if excuses.allows(doubt.kind):
        comparison.not_compared.append(NotCompared("the later steps", f"{doubt.text}; `{doubt.kind}` is allowed"))
    elif all(has_ended):
        comparison.not_compared.append(NotCompared("the later steps", f"{doubt.text}, as an epoch ends there"))
    elif has_ended[1] and plan and plan.epoch_steps == step:
        text = f"at step {step} the first epoch takes all of its samples, and OLD ends it without its last ones"
        comparison.differences.append(Difference("length", "", position, text))
    else:
        text = f"{doubt.text}, and that was not seen to be the end of an epoch in both"
        comparison.doubts.append(Doubt(doubt.kind, text, position, doubt.reason))
