"""Does tensor memory grow at every optimizer step?"""

from __future__ import annotations

import gc

from zeromatrix.protocol.checks import Outcome

from ..audit.memory import MIB
from ._subject import Training

# A list of losses grows too, but by less than this.
FLOOR_MIB = 0.25
FEWEST_STEPS = 3


def run(training: Training) -> Outcome:
    held = training.audit.held
    if len(held) < FEWEST_STEPS:
        return Outcome("skipped", detail=f"it needs {FEWEST_STEPS} optimizer steps, and the run took {len(held)}")
    growth = min(after - before for before, after in zip(held, held[1:])) / MIB
    if growth > FLOOR_MIB:
        # The probe collects little between steps, so some of that may be garbage that Python would have freed.
        gc.collect()
        growth = min(growth, (training.audit.memory.held() - held[0]) / MIB / (len(held) - 1))
    if growth <= FLOOR_MIB:
        return Outcome("passed", max(growth, 0.0), FLOOR_MIB)
    detail = (
        f"tensor memory grows by at least {growth:.3g} MiB at every step from the first on: "
        f"from {held[0] / MIB:.1f} MiB to {held[-1] / MIB:.1f} MiB in {len(held)} steps"
    )
    return Outcome("failed", growth, FLOOR_MIB, detail)
