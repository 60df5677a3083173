"""How far into its training a run was followed."""

from zeromatrix.comparison.settings import warm_up_end
from zeromatrix.comparison.trace import Trace
from zeromatrix.model.records import Result

THE_LATER_STEPS = "the later steps"


def why_not_later(result: Result, trace: Trace) -> str:
    """Empty for a run that came to its own end."""
    steps, planned = len(result.steps), trace.header.planned_steps
    if result.row.kind != "script" or steps < (result.row.steps or 0) or steps == planned or trace.header.has_ended:
        return ""
    end = warm_up_end(trace.engines[0]) if "settings" in trace.engines[0].tables else 0
    warm_up = f"before the end of its warm-up at step {end}" if end > steps else "with no warm-up left"
    return f"the script was ended after step {steps} of {planned or 'an unknown number'}, {warm_up}"
