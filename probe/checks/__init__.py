"""One module for each entry of protocol.CHECKS. Each has `run(training) -> Outcome`, which every rank calls."""

from __future__ import annotations

import importlib
import traceback

from ..protocol import CHECKS, Outcome
from ..stops import as_stop
from ..training import Training

CATCH_UP_SECONDS = 10


def run_checks(training: Training) -> None:
    """Every check runs, also after another has failed."""
    reporter = training.reporter
    for name in sorted(training.job.checks, key=lambda name: not CHECKS[name].needs_engine):
        reporter.publish(phase="train", doing=f"checking {name}", item=name)
        ended = reporter.state.checks_ended + 1
        try:
            if not CHECKS[name].needs_engine:
                training.free_engine()
            outcome = importlib.import_module(f"{__name__}.{name}").run(training)
        except Exception as error:
            reporter.publish(checks_ended=ended)
            if not reporter.others_catch_up(training.job.ranks, CATCH_UP_SECONDS):
                raise  # they wait in a collective that this rank has left
            traceback.print_exc()
            stop = as_stop(error)
            outcome = Outcome(stop.status, detail=str(stop), crashed=True)
        reporter.publish(checks={name: outcome}, checks_ended=ended)
