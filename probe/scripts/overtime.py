"""Lets a script go on after its measured steps, where those leave a question open."""

from __future__ import annotations

import time

from zeromatrix.protocol.jobs import ScriptJob

from ..audit.audit import Audit
from ..checks import leak
from ..tensors import ranks
from ..trace.epochs import Loaders
from ..trace.feeding import FeedingWatch
from .trials import Trials

# For a trial to be undone: so many steps, and this share of the time that an ending may take.
STEPS_FOR_A_TRIAL, SHARE_OF_THE_TIME = 300, 1 / 6
# One may finish the epoch that is cut, and the next shows what its end has freed.
STEPS_FOR_AN_EPOCH = 2


class Overtime:
    """Every rank gets the same answers."""

    def __init__(self, job: ScriptJob, loaders: Loaders, trials: Trials | None) -> None:
        self._job, self._loaders, self._trials = job, loaders, trials
        self._last_step = 0
        self._deadline = float("inf")

    @property
    def has_begun(self) -> bool:
        return bool(self._last_step)

    def begins(self, audit: Audit) -> bool:
        datasets = set(audit.watcher(FeedingWatch).batches_per_step())
        may_be_a_trial, grows = ranks.over_ranks(
            bool(self._trials and self._trials.may_be_running(audit)),
            "leak" in self._job.checks and bool(datasets) and leak.lasting_growth(audit) > leak.FLOOR_MIB,
        )
        if grows:
            self._loaders.end_epoch_of(datasets)
            audit.has_gone_on = True
            self._last_step = len(audit.trajectory) + STEPS_FOR_AN_EPOCH
        elif may_be_a_trial:
            self._last_step = len(audit.trajectory) + STEPS_FOR_A_TRIAL
            self._deadline = time.monotonic() + SHARE_OF_THE_TIME * self._job.ending_seconds
        return self.has_begun

    def goes_on(self, audit: Audit) -> bool:
        return len(audit.trajectory) < self._last_step and not ranks.over_ranks(time.monotonic() > self._deadline)[0]
