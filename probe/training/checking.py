"""Runs the checks of a training whose measured steps are over."""

from __future__ import annotations

import gc
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from zeromatrix.protocol.checks import CHECKS, LEFT_CHECKPOINT, TAKEN_CHECKPOINT, Outcome, worst

from ..audit.observer import Observer
from ..base.stops import as_stop, blaming_the_stack
from ..checkpoints.saving import Checkpoint
from ..checks import check_named
from ..checks._subject import Finished, Training
from ..handover import checkpoint as handover

CATCH_UP_SECONDS = 10


def run_checks(finished: Finished, observer: Observer) -> None:
    """Every check runs, also after another has failed."""
    job, names = finished.job, finished.job.checks
    folder = Path(job.leave_in or finished.reporter.folder)
    trainings = [
        Training(
            **vars(finished),
            audit=audit,
            checkpoint=Checkpoint(audit.engine, folder / f"checkpoint{number}", kept=bool(job.leave_in)),
        )
        for number, audit in enumerate(observer.stepped)
    ]
    observer.stop()
    for name in (name for name in names if CHECKS[name].needs_engine):
        if name == "resume" and job.leave_in:
            _run(LEFT_CHECKPOINT, trainings)
        _run(name, trainings)
        if name == "resume" and job.take_from:
            _run(TAKEN_CHECKPOINT, trainings)
    if later := [name for name in names if not CHECKS[name].needs_engine]:
        with blaming_the_stack():
            while trainings:
                trainings.pop().audit.engine.destroy()
        gc.collect()
    for name in later:
        _run(name, [finished])


def _function_of(name: str) -> Callable[[Any], Outcome]:
    return {LEFT_CHECKPOINT: handover.leave, TAKEN_CHECKPOINT: handover.take}.get(name) or check_named(name).run


def _run(name: str, subjects: Sequence[Finished]) -> None:
    job, reporter = subjects[0].job, subjects[0].reporter
    reporter.publish(phase="train", doing=f"checking {name}", item=name)
    ended = reporter.state.checks_ended + 1
    try:
        outcome = worst([_function_of(name)(subject) for subject in subjects])
    except Exception as error:
        reporter.publish(checks_ended=ended)
        if not reporter.others_catch_up(job.ranks, CATCH_UP_SECONDS):
            raise  # they wait in a collective that this rank has left
        traceback.print_exc()
        stop = as_stop(error)
        outcome = Outcome(stop.status, detail=str(stop), crashed=True)
    if reporter.rank == 0:
        print(f"zeromatrix: {name} {outcome.status}{f': {outcome.detail}' if outcome.detail else ''}", flush=True)
    reporter.publish(checks={name: outcome}, checks_ended=ended)
