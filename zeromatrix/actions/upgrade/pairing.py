"""One stage and workload: OLD's run, and every run that follows it from the same start."""

import statistics
from dataclasses import dataclass, replace
from pathlib import Path

from zeromatrix.actions.run import Options, SessionPlan, run_plan, say_stored
from zeromatrix.actions.task_run import Installing, TaskRun
from zeromatrix.actions.upgrade.sides import variant
from zeromatrix.base import interrupts
from zeromatrix.base.files import digest
from zeromatrix.base.log import Log
from zeromatrix.cells.project import Project
from zeromatrix.kinds.conditions import GIVER, STAGE, Handover
from zeromatrix.kinds.training import TrainingTask
from zeromatrix.matrix.schema import Gates
from zeromatrix.model.records import Result
from zeromatrix.pages.terminal import Terminal
from zeromatrix.store.merge import stored
from zeromatrix.verdict import cost
from zeromatrix.verdict.facts import Facts, Pair, Turns
from zeromatrix.verdict.rules import judge
from zeromatrix.verdict.trajectory import PARTS_FROM_OLD

DEFAULT_GATES = Gates(breaks="user", memory=1.1)


@dataclass(frozen=True)
class Subject:
    """A task, with the project in whose folder it runs."""

    project: Project
    task: TrainingTask


@dataclass(frozen=True)
class Measured(Subject):
    result: Result
    packages: dict[str, str]


class Pairing:
    """Runs OLD and its followers. OLD leaves its weights and checkpoint in `folder` until the command ends."""

    def __init__(self, old: Subject, new: Subject, folder: Path, terminal: Terminal) -> None:
        self.old_subject, self.new_subject = old, new
        self._folder, self._terminal = folder, terminal
        self._gates = new.task.gates(DEFAULT_GATES)
        self._old = _stored(old)
        self._old_has_run = False
        self._again: Measured | None = None

    @property
    def old(self) -> Measured:
        return self._old if _is_usable(self._old) and self._old else self._giver()

    @property
    def engines_stage(self) -> int:
        """The stage that OLD's engine really had, for a script whose stage is written in no file."""
        known = self._old.result.conditions_of("setting") if self._old else {}
        settings = known if STAGE in known else self.old.result.conditions_of("setting")
        return int(settings.get(STAGE, self.old_subject.task.stage))

    def _giver(self) -> Measured:
        """OLD, as it ran in this command: a stored run has left nothing to hand over."""
        crashed = (
            self._old
            and _is_usable(self._old)
            and self._old.result.row.status != "passed"
            and not self._old.result.steps
        )
        if not (self._old_has_run or crashed):
            self._folder.mkdir()
            self._old, self._old_has_run = self._run(self.old_subject, Handover(leave_in=self._folder)), True
        assert self._old is not None
        return self._old

    def kept(self, subject: Subject) -> Measured | None:
        """A stored run of `subject` that has followed this OLD."""
        found = _stored(subject)
        if not (found and _is_usable(found) and self._old and _is_usable(self._old)):
            return None
        failed_to_install = found.result.row.phase == "install"
        return (
            found
            if failed_to_install or found.result.conditions_of("handover").get(GIVER) == _mark(self._old)
            else None
        )

    def follow(self, subject: Subject) -> Measured:
        if found := self.kept(subject):
            say_stored(self._terminal, found.result.row)
            return found
        giver = self._giver()
        return self._run(subject, Handover(take_from=self._folder if giver.result.steps else None, giver=_mark(giver)))

    def _run(self, subject: Subject, handover: Handover) -> Measured:
        project, task = subject.project, subject.task
        rows = run_plan(
            project, SessionPlan(task.session, [replace(task, handover=handover)], []), Options(), self._terminal
        )
        interrupts.check()
        found = _stored(subject) if rows[0].run else None
        return found or Measured(project, task, Result(rows[0]), {})

    def pair(self, new: Measured, timed: bool = True) -> Pair:
        """Pairs `new` with OLD, and makes the further runs that their verdict needs."""
        pair = Pair(new.result.row.key, Facts.of(self.old.result), Facts.of(new.result), self._gates, in_upgrade=True)
        if any(finding.symptom == PARTS_FROM_OLD for finding in judge([pair]).findings):
            pair = replace(pair, old_again=self._old_again().result)
        if timed and pair.trained and self._gates.time != "off":
            pair = replace(pair, turns=self._in_turns(new, self._gates.time))
        return pair

    def _old_again(self) -> Measured:
        if self._again is None:
            project, task = self.old_subject.project, self.old_subject.task
            self._again = self.follow(Subject(project, task.on(variant(task.stack, f"{task.stack.name}+again"))))
        return self._again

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


def _stored(subject: Subject) -> Measured | None:
    found = stored(subject.project, subject.task)
    return found and Measured(subject.project, subject.task, *found)


def _is_usable(measured: Measured | None) -> bool:
    return measured is not None and measured.result.row.status not in ("error", "skipped")


def _mark(old: Measured) -> str:
    """A digest that is equal for two runs of OLD if they would hand over the same."""
    result = old.result
    inputs = sorted((each.kind, each.name, each.digest) for each in result.inputs if each.kind != "local file")
    start = [result.conditions_of(kind) for kind in ("weights", "data", "random")]
    return digest([result.row.definition, result.row.status, inputs, old.packages, start])
