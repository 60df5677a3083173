"""What a run is: its side, its changes, and what it starts from."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from zeromatrix.cells.project import Project
from zeromatrix.kinds.training import TrainingTask
from zeromatrix.model.records import Result
from zeromatrix.protocol.changes import CONTROLS, FP32, NO_CHANGES, NO_DROPOUT, RESUMED, SMALL, Changes, switched
from zeromatrix.protocol.checks import AUDIT_CHECKS, CHECKS
from zeromatrix.store.merge import Merged

# The only changes that a restart is repeated with. No other run's checkpoint would be resumed.
STILL_SAVING = frozenset({FP32, NO_DROPOUT, *CONTROLS})


@dataclass(frozen=True, eq=False)
class Side:
    """A project, and the task in it that has a stack, a stage and a command."""

    project: Project
    task: TrainingTask


@dataclass(frozen=True, eq=False)
class Measured(Side):
    result: Result
    packages: dict[str, str]


@dataclass(frozen=True, eq=False)
class StoredSide:
    """A row that ran before this command. It has left no weights or checkpoint for other runs."""

    result: Result
    store: Merged
    # Gives the side that can run it once more, if this machine still can.
    runnable: Callable[[], Side | None] = lambda: None


@dataclass(frozen=True)
class RunSpec:
    """One run. Equal specs are run once.

    Attributes:
        side: What is run.
        changes: How it differs from the run that the user would start.
        start: The run whose first weights it is given, wherever its own differ.
        resumes: The run from whose checkpoint it goes on.
        replays: The run whose recorded batches it is given.
        saves: It leaves a checkpoint by the script's own means, for a run that resumes it.
        may_shorten_epochs: If its restart needs shorter epochs, that gets another run, and this one needn't save.
        origin: The unchanged run that it was derived from. A stored run is reused only with that very one.
    """

    side: Side | StoredSide
    changes: Changes = NO_CHANGES
    start: "RunSpec | None" = None
    resumes: "RunSpec | None" = None
    replays: "RunSpec | None" = None
    saves: bool = False
    may_shorten_epochs: bool = False
    origin: "RunSpec | None" = None

    @property
    def spared(self) -> frozenset[str]:
        """The checks that it does without. A variant must pass the audit to be believed, and a control run needn't."""
        if self.changes.is_control:
            return frozenset(CHECKS)
        return frozenset(CHECKS) - AUDIT_CHECKS if self.changes else frozenset()

    def changed(self, changes: Changes) -> "RunSpec":
        """The same run with these changes too, from the same weights."""
        if self.changes | changes == self.changes:
            return self
        start = self.start
        if SMALL in changes:  # the real model's weights don't fit its copy
            start = None
        elif FP32 in changes:  # weights that were rounded to 16 bits are no start for it
            start = start and start.changed(switched(FP32))
        elif isinstance(self.side, Side) and not self.resumes:
            start = start or self
        replays = self if changes.regrouping and not self.replays else self.replays
        if replays and FP32 in changes:  # nor are batches that were
            replays = replays.changed(switched(FP32))
        of_the_training = switched(*(switch for switch in changes.switches if switch not in CONTROLS))
        return replace(
            self,
            changes=self.changes | changes,
            start=start,
            replays=replays,
            resumes=self.resumes and self.resumes.changed(of_the_training),
            saves=self.saves and not (changes.settings or changes.is_short) and {*changes.switches} <= STILL_SAVING,
            origin=self.origin or self,
        )

    def resumed_by(self, run: "RunSpec", changes: Changes = NO_CHANGES) -> "RunSpec":
        """That run's side, resumed from this run's checkpoint.

        A real resume has only the checkpoint. Another side is still given the first weights that it had unbroken.
        """
        return RunSpec(
            side=run.side,
            changes=self.changes | changes | switched(RESUMED),
            start=None if run.side is self.side else run.start,
            resumes=self,
            origin=run.origin or run,
        )
