"""Has all ranks skip a check that one of them can't go on with, though the others may be waiting in a collective."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Iterator
from typing import NoReturn

from zeromatrix.protocol.checks import Outcome

from ..base.meetings import Meetings
from ..base.reporter import Reporter

PATIENCE_SECONDS, LOOK_SECONDS = 10, 0.2


class Skipping:
    """Stands around the checks. Hold `lock` to answer one: once the ranks are leaving, it is never free again."""

    def __init__(self, reporter: Reporter, ranks: int, checks: list[str]) -> None:
        self._reporter, self._ranks, self._checks = reporter, ranks, checks
        self._leaving = Meetings(reporter.folder / "leaving", reporter.rank, ranks)
        self._over = threading.Event()
        self.lock = threading.Lock()

    def __enter__(self) -> Skipping:
        if self._ranks > 1:
            threading.Thread(target=self._follow, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self._over.set()

    def agreed(self, check: str, error: BaseException, reason: str) -> Outcome:
        """Returns only if every rank stopped at the same place. Else no collective is safe, and the job ends here."""
        frames = [frame for each in _chain(error) for frame in traceback.extract_tb(each.__traceback__)]
        place = [[frame.name, frame.lineno] for frame in frames]
        folder = self._reporter.folder / f"skipping{self._checks.index(check)}"
        places = Meetings(folder, self._reporter.rank, self._ranks).gather(place, PATIENCE_SECONDS)
        if places != [place] * self._ranks:
            self._leave(check, f"{reason} (on rank {self._reporter.rank})")
        return Outcome("skipped", detail=reason)

    def _follow(self) -> None:
        while not self._over.wait(LOOK_SECONDS):
            for check, reason in self._leaving.waiting():
                self._leave(check, reason)

    def _leave(self, check: str, reason: str) -> NoReturn:
        with self.lock:
            later = f"not tried, as the ranks were out of sync after `{check}`"
            left = [name for name in self._checks if name not in self._reporter.state.checks]
            outcomes = {name: Outcome("skipped", detail=reason if name == check else later) for name in left}
            self._reporter.publish(checks=outcomes, status="passed")
            # No rank exits before all have answered, or the others would fail for want of it.
            self._leaving.gather([check, reason], PATIENCE_SECONDS / 2)
            self._reporter.end()


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
