"""One stage and workload: OLD's run, and every run that follows it from the same start."""

import statistics
from dataclasses import dataclass, replace
from pathlib import Path

from zeromatrix.actions.run import Options, SessionPlan, run_plan, say_stored
from zeromatrix.actions.task_run import Installing, TaskRun
from zeromatrix.base import interrupts
from zeromatrix.base.files import digest
from zeromatrix.base.log import Log
from zeromatrix.cells.project import Project
from zeromatrix.kinds.conditions import GIVER, STAGE, Handover
from zeromatrix.kinds.training import TrainingTask
from zeromatrix.matrix.schema import Gates
from zeromatrix.model.records import Result, Row
from zeromatrix.pages.terminal import Terminal
from zeromatrix.store.merge import stored
from zeromatrix.verdict import cost
from zeromatrix.verdict.facts import Facts, Pair, Turns


@dataclass(frozen=True)
class Subject:
    """A task, with the project in whose folder it runs."""

    project: Project
    task: TrainingTask


@dataclass(frozen=True)
class Measured(Subject):
    result: Result
    packages: dict[str, str]


@dataclass(frozen=True)
class Reuse:
    """Which stored runs count. A script may read anything, so without `--resume` only this command's do."""

    resume: bool
    # The run folders that were there when the command started.
    earlier: frozenset[str]

    def takes(self, row: Row) -> bool:
        return self.resume or row.run not in self.earlier


class Pairing:
    """Runs OLD and its followers. OLD leaves its weights and checkpoint in `folder` until the command ends."""

    def __init__(
        self, old: Subject, new: Subject, folder: Path, terminal: Terminal, reuse: Reuse, gates: Gates
    ) -> None:
        self.old_subject, self.new_subject = old, new
        self._folder, self._terminal, self.reuse, self._gates = folder, terminal, reuse, gates
        self._old = self._stored(old)
        self._old_has_run = False

    @property
    def old(self) -> Measured:
        return self._old or self._giver()

    @property
    def engines_stage(self) -> int:
        """The stage that OLD's engine really had, for a script whose stage is written in no file."""
        return int(self.old.result.conditions_of("setting").get(STAGE, self.old_subject.task.stage))

    def _stored(self, subject: Subject) -> Measured | None:
        found = _newest(subject)
        is_usable = found and found.result.row.status not in ("error", "skipped")
        return found if found and is_usable and self.reuse.takes(found.result.row) else None

    def _giver(self) -> Measured:
        """OLD, as it ran in this command: a stored run has left nothing to hand over."""
        if self._old is None or (self._old.result.steps and not self._old_has_run):
            self._old, self._old_has_run = self._run(self.old_subject, Handover(leave_in=self._folder)), True
        return self._old

    def kept(self, subject: Subject) -> Measured | None:
        """A stored run of `subject` that has followed this OLD."""
        found = self._stored(subject)
        if not (found and self._old):
            return None
        has_followed = found.result.conditions_of("handover").get(GIVER) == _mark(self._old)
        return found if has_followed or found.result.row.phase == "install" else None

    def follow(self, subject: Subject) -> Measured:
        if found := self.kept(subject):
            say_stored(self._terminal, found.result.row)
            return found
        giver = self._giver()
        handover = Handover(take_from=self._folder if giver.result.steps else None, giver=_mark(giver))
        return self._run(subject, handover, resolve=subject is self.new_subject)

    def _run(self, subject: Subject, handover: Handover, resolve: bool = False) -> Measured:
        project, task = subject.project, subject.task
        plan = SessionPlan(task.session, [replace(task, handover=handover)], [])
        rows = run_plan(project, plan, Options(resolve=resolve), self._terminal)
        interrupts.check()
        found = _newest(subject)
        return (
            found
            if found and rows[0].run and found.result.row.run == rows[0].run
            else Measured(project, task, Result(rows[0]), {})
        )

    def pair(self, new: Measured, timed: bool = True) -> Pair:
        """Pairs `new` with OLD, and makes the further runs that their verdict needs."""
        pair = Pair(new.result.row.key, Facts.of(self.old.result), Facts.of(new.result), self._gates, in_upgrade=True)
        if timed and pair.trained and self._gates.time != "off":
            pair = replace(pair, turns=self._in_turns(new, self._gates.time))
        return pair

    def _in_turns(self, new: Subject, limit: float) -> Turns:
        """These runs are not stored: a time holds only beside its neighbours."""
        times: tuple[list[float], list[float]] = [], []
        while not cost.is_decided(Turns(*times), limit):
            for subject, own in zip((self.old_subject, new), times, strict=True):
                with self._terminal.progress(f"{subject.task.key}, timing {len(own) + 1}") as progress:
                    result = TaskRun(subject.project, subject.task, Installing(), Log(), progress).run()
                interrupts.check()
                if not (seconds := cost.settled_seconds(result)):
                    return Turns([], [])
                own.append(statistics.median(seconds))
        return Turns(*times)


def _newest(subject: Subject) -> Measured | None:
    found = stored(subject.project, subject.task)
    return found and Measured(subject.project, subject.task, *found)


def _mark(old: Measured) -> str:
    """A digest that is equal for two runs of OLD if they would hand over the same."""
    result = old.result
    inputs = sorted((each.kind, each.name, each.digest) for each in result.inputs if each.kind != "local file")
    start = [result.conditions_of(kind) for kind in ("weights", "data", "random")]
    return digest([result.row.definition, result.row.status, inputs, old.packages, start])
