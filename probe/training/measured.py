"""When the measured steps are over, and what is reported of them."""

from __future__ import annotations

import copy

from zeromatrix.protocol.measurements import Compiling, Trained

from .. import device
from ..audit.audit import Audit
from ..base.reporter import Reporter
from ..base.stops import NotMeasured, StackFailed
from ..trace.recorder import Recorder

# fp16 may skip its first steps, and a warm-up may move nothing. A run goes up to this far for a step to judge.
MOST_STEPS = 50


def is_enough(audit: Audit, wanted: int) -> bool:
    taken = len(audit.trajectory)
    return taken >= wanted and bool(audit.has_judged or audit.first_bad_loss or taken >= MOST_STEPS)


def report(
    reporter: Reporter, recorder: Recorder, audits: list[Audit], step_seconds: float, compiling: Compiling | None
) -> None:
    """Publishes the measured steps, and raises if the run can't go on to its checks."""
    lead = audits[0]
    reporter.publish(
        trained=Trained(
            round(step_seconds, 4),
            device.memory_peak() >> 20,
            compiling,
            list(lead.trajectory),
            lead.engine.settings(),
            copy.deepcopy(recorder.finish(audits, reporter.folder)),  # the script may go on
        )
    )
    if bad_loss := next((audit.first_bad_loss for audit in audits if audit.first_bad_loss), ""):
        raise StackFailed(bad_loss, phase="numerics")
    if not any(audit.has_judged for audit in audits):
        if not lead.held:
            why = "the engine skipped every one, as it does when a gradient overflows"
        elif not any(any(step.rates) for step in lead.trajectory):
            why = "the learning rate was 0 throughout"
        else:
            why = "none had a gradient that moved a weight, as when every label is masked"
        raise NotMeasured(f"none of {len(lead.trajectory)} optimizer steps can be judged: {why}")
