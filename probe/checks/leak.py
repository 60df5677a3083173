"""Does tensor memory grow at every optimizer step?"""

from __future__ import annotations

import gc

from zeromatrix.protocol.checks import Outcome

from ..audit.audit import Audit
from ..audit.memory import MIB
from ._subject import Training

# A list of losses grows too, but by less than this.
FLOOR_MIB = 0.25
FEWEST_STEPS = 3


def _least_growth(held: list[int]) -> float:
    return min((after - before for before, after in zip(held, held[1:])), default=0) / MIB


def lasting_growth(audit: Audit) -> float:
    """In MiB for each step."""
    held, growth = audit.held, _least_growth(audit.held)
    if growth <= FLOOR_MIB or audit.has_gone_on:  # by now it may have ended, which frees a leak too
        return growth
    # The probe collects little between steps, so some of that may be garbage that Python would have freed.
    gc.collect()
    return min(growth, (audit.memory.held() - held[0]) / MIB / (len(held) - 1))


def run(training: Training) -> Outcome:
    audit, held = training.audit, training.audit.held
    if len(held) < FEWEST_STEPS:
        return Outcome("skipped", detail=f"it needs {FEWEST_STEPS} optimizer steps, and the run took {len(held)}")
    growth = lasting_growth(audit)
    if audit.has_gone_on and growth > -FLOOR_MIB:  # a shorter step adds less, and frees nothing
        growth = _least_growth(held[: training.job.steps])
    if growth <= FLOOR_MIB:
        freed = (
            f"tensor memory grows by {_least_growth(held[:FEWEST_STEPS]):.3g} MiB a step until the epoch's end frees it"
        )
        return Outcome("passed", max(growth, 0.0), FLOOR_MIB, freed if audit.has_gone_on else "")
    detail = (
        f"tensor memory grows by at least {growth:.3g} MiB at every step from the first on: "
        f"from {held[0] / MIB:.1f} MiB to {held[-1] / MIB:.1f} MiB in {len(held)} steps"
    )
    return Outcome("failed", growth, FLOOR_MIB, detail)
