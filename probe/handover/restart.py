"""Has OLD's script leave a checkpoint by its own means, for a new process to resume from."""

from __future__ import annotations

from pathlib import Path
from typing import Callable

from zeromatrix.protocol.changes import PERTURBED, RESUMED
from zeromatrix.protocol.jobs import ScriptJob
from zeromatrix.protocol.restart import (
    MOST_STEPS_TO_A_CHECKPOINT,
    first_epochs_end,
    needs_shorter_epochs,
    restart_steps,
    stop_step,
)
from zeromatrix.protocol.trace import TraceHeader, TrainerPlan

from ..audit.audit import Audit
from ..base.reporter import Reporter
from ..base.stops import NotMeasured, describe
from ..checkpoints.room import lack_of_room, sizes
from ..tensors import ranks
from .copier import Copier


class Restart:
    """A framework either saves and resumes when it is told to, or tells when the script has saved."""

    def __init__(self, job: ScriptJob, reporter: Reporter, header: TraceHeader, copier: Copier | None) -> None:
        self._job, self._reporter, self._header, self._copier = job, reporter, header, copier
        self._folder = Path(job.restart_in)
        self._saves = job.saves_for_restart
        self._audit: Audit | None = None
        self._taken = 0
        self._is_copied = False

    @property
    def checkpoint(self) -> Path | None:
        """The folder in which OLD's framework has saved, if this run's is to resume from it."""
        return self._folder if RESUMED in self._job.changes and not self._job.own_saves else None

    def plans(self, steps: int, plan: TrainerPlan | None) -> None:
        """The framework means to take that many optimizer steps from here on; 0 if it knows no end."""
        self._header.planned_steps = self._header.planned_steps or steps or None
        self._header.trainer = self._header.trainer or plan

    @property
    def _due(self) -> int | None:
        job, header = self._job, self._header
        planned = header.planned_steps or job.steps
        if header.trainer:
            reach = job.steps, planned, header.trainer
            if job.changes.epoch_steps or not needs_shorter_epochs(*reach):
                return stop_step(*reach)
            if job.may_shorten_epochs:
                return None
            if not header.trainer.resumes_inside_epochs:
                return first_epochs_end(*reach)
        return min(job.steps, planned) // 2

    def may_save(self, save: Callable[[str], None]) -> None:
        """A framework calls it between two steps, where it would save."""
        header, audit = self._header, self._audit
        if not (self._saves and audit and self._taken == self._due) or self._job.own_saves or header.saved_after:
            return
        if PERTURBED in self._job.changes:  # nothing resumes it, but it must go on for as long as the run that saved
            header.saved_after = self._taken
            return
        needs = sizes(audit.layout) if audit.layout else None
        header.why_unsaved = lack_of_room(self._folder, needs.optimizer + 2 * needs.module, 0) if needs else ""
        if header.why_unsaved:
            return
        self._reporter.publish(doing="saving a checkpoint to restart from")
        try:
            save(str(self._folder))
        except Exception as error:  # the script itself may never save, and the other ranks wait for this one
            advice = "to go without a restart, set `checks: {resume: false}` in matrix.yaml"
            self._reporter.end(NotMeasured(f"it can't save a checkpoint: {describe(error)}; {advice}"))
        header.saved_after = self._taken

    def script_has_saved(self) -> None:
        if self._saves and self._job.own_saves and self._taken and not self._header.saved_after:
            self._header.saved_after = self._taken

    def step_ended(self, audit: Audit) -> None:
        """By the end of the next step, every rank has written all that belongs to the script's checkpoint."""
        self._audit, self._taken = audit, len(audit.trajectory)
        if self._saves and self._job.own_saves and not self._is_copied:  # often only rank 0 saves
            (step,) = ranks.over_ranks(self._header.saved_after or 0, operation=ranks.MAX)
            self._header.saved_after = int(step) or None
        if self._job.own_saves and self._header.saved_after and not self._is_copied:
            self._is_copied = True
            if self._copier:
                self._copier.copy()
            ranks.barrier()

    @property
    def needs_more_steps(self) -> bool:
        job, saved = self._job, self._header.saved_after
        if not self._saves:
            return False
        if saved:
            return self._taken < saved + restart_steps(job.steps)
        if job.own_saves:
            return self._taken < MOST_STEPS_TO_A_CHECKPOINT
        return self._header.trainer is not None and self._taken <= (self._due or 0)

    def finish(self) -> None:
        if self._header.saved_after == self._taken:  # no step has followed it
            self._header.saved_after = None
        self._saves, self._audit = False, None
