"""Takes a script from its last measured step to its own end, if that comes soon."""

from __future__ import annotations

import threading
import time
from typing import Callable

from zeromatrix.protocol.jobs import ScriptJob
from zeromatrix.protocol.state import LoopEnd

from ..audit.audit import Audit
from ..base.reporter import Reporter
from ..base.stops import NotMeasured
from ..tensors import ranks
from .saves import Saves

# A loop without a flag to end it may go on for so many steps, and for this share of the ending's time.
MOST_STEPS, SHARE_FOR_THE_LOOP = 100, 1 / 6


class Ending:
    """Cutting a hand-written loop short breaks correct scripts, so only a framework's is ended, by its own flag."""

    def __init__(self, job: ScriptJob, reporter: Reporter, saves: Saves) -> None:
        self._job, self._reporter, self._saves = job, reporter, saves
        self._stop_loop: Callable[[], bool] | None = None
        self._began: tuple[int, float] | None = None
        self._judging = threading.Lock()
        self._timer = threading.Timer(job.ending_seconds, self._run_over)
        self._timer.daemon = True

    def loop_stops_by(self, stop: Callable[[], bool]) -> None:
        """A framework's loop has begun. `stop` ends it after this step, and says whether it would have gone on."""
        self._stop_loop = stop

    def step_ended(self, audit: Audit, *, is_enough: bool) -> bool:
        """Whether the script may go on. Every rank gets the same answer."""
        self._saves.audit, taken = audit, len(audit.trajectory)
        if not is_enough:
            return True
        if self._began is None:
            self._began = taken, time.monotonic()
            self._note("stopped" if self._stop_loop and self._stop_loop() else "untouched")
            if self._reporter.rank == 0:
                self._timer.start()
            return True
        is_late = time.monotonic() - self._began[1] > SHARE_FOR_THE_LOOP * self._job.ending_seconds
        if ranks.over_ranks(is_late)[0] or taken - self._began[0] >= MOST_STEPS:
            self._note("endless")
            return False
        return True

    def _note(self, loop: LoopEnd) -> None:
        self._reporter.publish(loop=loop, doing="letting the script finish")

    def script_ended(self) -> None:
        """Every rank calls it, if the script has come to its end without an exception."""
        self._saves.try_sharded()

    def judge_saves(self) -> None:
        """It calls no collective, so it is safe after an exception too."""
        self._timer.cancel()
        with self._judging:
            if self._reporter.rank == 0 and self._reporter.state.reload is None:
                self._reporter.publish(doing="loading what the script has saved")
                self._reporter.publish(reload=self._saves.judged(self._reporter.folder, self._job.ending_seconds))

    def _run_over(self) -> None:
        self.judge_saves()
        limit = f"{self._job.ending_seconds:g} s, a tenth of `timeout`"
        self._reporter.end(NotMeasured(f"it had not ended after {limit}", cause="time"))
