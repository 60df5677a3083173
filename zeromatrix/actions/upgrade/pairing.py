"""One stage and workload: OLD's run, and every run that follows it from the same start."""

import shutil
import statistics
from dataclasses import dataclass, replace
from pathlib import Path

from zeromatrix.actions.run import Options, SessionPlan, run_plan, say_stored
from zeromatrix.actions.task_run import Installing, TaskRun
from zeromatrix.actions.witnessing import as_witness
from zeromatrix.base import interrupts
from zeromatrix.base.files import digest
from zeromatrix.base.log import Log
from zeromatrix.cells.project import Project
from zeromatrix.kinds.conditions import GIVER, STAGE, Handover
from zeromatrix.kinds.training import TrainingTask
from zeromatrix.matrix.schema import Gates
from zeromatrix.model.differences import Witness
from zeromatrix.model.records import Result, Row
from zeromatrix.pages.terminal import Terminal
from zeromatrix.protocol.trace import NUDGED, RESUMED, is_short
from zeromatrix.store.merge import stored
from zeromatrix.verdict import cost, witnesses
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
            handover = self._saving(Handover(leave_in=self._folder), ())
            self._old, self._old_has_run = self._run(self.old_subject, handover), True
        return self._old

    def _saving(self, handover: Handover, ways: tuple[str, ...]) -> Handover:
        """Has a run of OLD leave the script's own checkpoint."""
        tasks = self.old_subject.task, self.new_subject.task
        if not all(task.kind == "script" and task.checks["resume"] for task in tasks) or is_short(ways):
            return handover
        if NUDGED in ways and not tasks[0].section.restart:  # else it must go on for as long as OLD did
            return handover
        folder = self._restart_folder(ways)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        return replace(handover, restart_in=folder, restart_asked=bool(self.old_subject.task.section.restart))

    def _restart_folder(self, ways: tuple[str, ...]) -> Path:
        return self._folder / "+".join(["restart", *ways])

    def kept(self, subject: Subject, giver: str = "") -> Measured | None:
        """A stored run of `subject` that has followed this OLD."""
        found = self._stored(subject)
        if not (found and self._old):
            return None
        has_followed = found.result.conditions_of("handover").get(GIVER) == (giver or _mark(self._old))
        return found if has_followed or found.result.row.phase == "install" else None

    def follow(self, subject: Subject) -> Measured:
        if found := self.kept(subject):
            say_stored(self._terminal, found.result.row)
            return found
        giver = self._giver()
        handover = Handover(take_from=self._folder if giver.result.steps else None, giver=_mark(giver))
        return self._run(subject, handover, resolve=subject is self.new_subject)

    def _witness(self, witness: Witness, new: Measured, may_be_stored: bool = True) -> Result:
        side = self.old if witness.side == "old" else new
        subject = Subject(side.project, as_witness(side.task, witness))
        giver = witnesses.giver(witness, self.old.result, new.result, handed_over=True)
        if may_be_stored and (found := self.kept(subject, giver)):
            return found.result
        self._giver()
        handover = Handover(take_from=self._folder, giver=giver)
        if RESUMED in witness.ways:
            saved = Witness("old", witness.ways[:-1])
            if saved.ways and not self._restart_folder(saved.ways).exists():  # a stored run has left no checkpoint
                self._witness(saved, new, may_be_stored=False)
            handover = replace(handover, restart_in=self._restart_folder(saved.ways))
        elif witness.side == "old":
            handover = self._saving(handover, witness.ways)
        return self._run(subject, handover).result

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

    def pair(self, new: Measured, timed: bool = True, places: bool = True) -> Pair:
        """Pairs `new` with OLD, and makes the further runs that their verdict needs."""
        pair = Pair(new.result.row.key, Facts.of(self.old.result), Facts.of(new.result), self._gates, in_upgrade=True)
        # What is allowed or fixed may depend on the module.
        places = places or bool(self._gates.allow) or self.old.result.row.status != "passed"
        pair = witnesses.with_witnesses(pair, lambda witness: self._witness(witness, new), places)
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
    return digest([witnesses.mark(result), inputs, old.packages])
