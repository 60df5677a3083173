"""Runs the checks of a training whose measured steps are over."""

from __future__ import annotations

import gc
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from zeromatrix.protocol.blame import GROUP_TIMED_OUT
from zeromatrix.protocol.checks import CHECKS, LEFT_CHECKPOINT, TAKEN_CHECKPOINT, Outcome, worst
from zeromatrix.protocol.jobs import TrainingJob

from ..audit.observer import Observer
from ..base.stops import as_stop, blaming_the_stack, describe
from ..checkpoints.room import ran_out_of_memory
from ..checkpoints.saving import Checkpoint
from ..checks import check_named
from ..checks._subject import Finished, Skip, Training
from ..handover import checkpoint as handover
from .skipping import Skipping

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
    first = [check for name in names if CHECKS[name].needs_engine for check in _with_handover(name, job)]
    later = [name for name in names if not CHECKS[name].needs_engine]
    with Skipping(finished.reporter, job.ranks, [*first, *later]) as skipping:
        for name in first:
            _run(name, trainings, skipping)
        if later:
            with blaming_the_stack():
                while trainings:
                    trainings.pop().audit.engine.destroy()
            gc.collect()
        for name in later:
            _run(name, [finished], skipping)


def _with_handover(name: str, job: TrainingJob) -> list[str]:
    if name != "resume":
        return [name]
    before = [LEFT_CHECKPOINT] if job.leave_in else []
    after = [TAKEN_CHECKPOINT] if job.take_from else []
    return [*before, name, *after]


def _function_of(name: str) -> Callable[[Any], Outcome]:
    return {LEFT_CHECKPOINT: handover.leave, TAKEN_CHECKPOINT: handover.take}.get(name) or check_named(name).run


def _run(name: str, subjects: Sequence[Finished], skipping: Skipping) -> None:
    job, reporter = subjects[0].job, subjects[0].reporter
    reporter.publish(phase="train", doing=f"checking {name}", item=name)
    ended, outcomes = reporter.state.checks_ended + 1, []
    try:
        for subject in subjects:
            outcomes.append(_function_of(name)(subject))
            if outcomes[-1].status == "failed":  # it stands, even if the next engine's check is skipped
                with skipping.lock:
                    reporter.publish(checks={name: worst(outcomes)})
    except Exception as error:
        traceback.print_exc()
        if reason := str(error) if isinstance(error, Skip) else ran_out_of_memory(describe(error)):
            outcomes.append(skipping.agreed(name, error, reason))
        else:
            reporter.publish(checks_ended=ended)
            if not reporter.others_catch_up(job.ranks, CATCH_UP_SECONDS):
                raise  # they wait in a collective that this rank has left
            stop = as_stop(error)
            status = "error" if GROUP_TIMED_OUT.search(str(stop)) else stop.status
            outcomes.append(Outcome(status, detail=str(stop), crashed=True))
    outcome = worst(outcomes)
    with skipping.lock:
        if reporter.rank == 0:
            print(f"zeromatrix: {name} {outcome.status}{f': {outcome.detail}' if outcome.detail else ''}", flush=True)
        reporter.publish(checks={name: outcome}, checks_ended=ended)
