"""An engine whose measured steps are over: what a check is asked about."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from zeromatrix.protocol.checks import Outcome
from zeromatrix.protocol.jobs import TrainingJob

from ..audit.audit import Audit
from ..base.meetings import Meetings
from ..base.reporter import Reporter
from ..base.stops import describe
from ..checkpoints.saving import Checkpoint
from ..features.twin import Twin
from ..inspection.origins import Origins
from ..modules.workload import LoadedWorkload


def not_applicable(why: str) -> Outcome:
    return Outcome("skipped", detail=why, cause="does not apply")


def warning(detail: str) -> Outcome:
    return Outcome("warning", detail=detail, cause="warning")


@contextlib.contextmanager
def skipping_if_it_fails() -> Iterator[None]:
    """Stands around calls of the model that the script itself never made. Their exception is no fault of its."""
    try:
        yield
    except Exception as error:
        raise Skip(f"zeromatrix can't call the model by itself: {describe(error)}") from error


class Skip(Exception):
    """Ends a check as skipped, also where only this rank can't go on."""


@dataclass
class Finished:
    """All that a check gets which doesn't need the engine."""

    job: TrainingJob
    reporter: Reporter
    workload: LoadedWorkload | None
    # For each of a script's engines, what the `settings` check trains.
    twins: list[Twin | Outcome]
    # Which of a script's weights it has loaded.
    origins: Origins | None

    def meetings(self, name: str) -> Meetings:
        """For the waits in which a rank may work alone for long."""
        return Meetings(self.reporter.folder / "meetings" / name, self.reporter.rank, self.job.ranks)


@dataclass
class Training(Finished):
    audit: Audit
    checkpoint: Checkpoint

    def over_steps(self, check: str, unknown: str = "") -> Outcome:
        """Sums up a check that judged each step: its first failure, or else its highest figure."""
        outcomes = self.audit.outcomes.get(check, [])
        if failed := next((outcome for outcome in outcomes if outcome.status == "failed"), None):
            return failed
        if unknown or not outcomes:
            return Outcome("skipped", detail=unknown or "no optimizer step could be checked")
        return max(outcomes, key=lambda outcome: (outcome.status == "skipped", outcome.figure or 0))
