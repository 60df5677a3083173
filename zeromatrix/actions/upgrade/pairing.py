"""One stage and workload: OLD's run, and every run that follows it from the same start."""

import shutil
import statistics
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp

from zeromatrix.actions.run import say_stored
from zeromatrix.actions.sides.subject import Measured, Subject, measure
from zeromatrix.actions.task_run import Installing, TaskRun
from zeromatrix.actions.witnessing import as_witness
from zeromatrix.base import interrupts
from zeromatrix.base.files import digest
from zeromatrix.base.log import Log
from zeromatrix.kinds.conditions import LINEAGE, Handover
from zeromatrix.kinds.parity import ParityTask
from zeromatrix.kinds.training import TrainingTask
from zeromatrix.matrix.schema import Gates
from zeromatrix.model.axes import Axis
from zeromatrix.model.differences import Witness
from zeromatrix.model.records import Result, Row
from zeromatrix.pages import names
from zeromatrix.pages.terminal import Terminal
from zeromatrix.protocol.checks import SLOW_CHECKS
from zeromatrix.protocol.trace import NUDGED, RESUMED, is_short
from zeromatrix.protocol.variation import Variation
from zeromatrix.store.merge import stored
from zeromatrix.verdict import axes, cost, witnesses
from zeromatrix.verdict.facts import Facts, Pair, Turns
from zeromatrix.verdict.rules import comparison_of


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
        return self._old or self._fresh_old()

    def _stored(self, subject: Subject) -> Measured | None:
        found = _newest(subject)
        is_usable = found and found.result.row.status not in ("error", "skipped")
        return found if found and is_usable and self.reuse.takes(found.result.row) else None

    def _fresh_old(self) -> Measured:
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

    def kept(self, subject: Subject, lineage: str = "") -> Measured | None:
        """A stored run of `subject` that has followed this OLD."""
        found = self._stored(subject)
        if not (found and self._old):
            return None
        has_followed = found.result.conditions_of("handover").get(LINEAGE) == (lineage or _mark(self._old))
        return found if has_followed or found.result.row.phase == "install" else None

    def follow(self, subject: Subject) -> Measured:
        if found := self.kept(subject):
            say_stored(self._terminal, found.result.row)
            return found
        old = self._fresh_old()
        handover = Handover(take_from=self._folder if old.result.steps else None, lineage=_mark(old))
        return self._run(subject, handover, resolve=subject is self.new_subject)

    def _witness(self, witness: Witness, new: Measured, may_be_stored: bool = True) -> Result:
        side = self.old if witness.side == "old" else new
        subject = Subject(side.project, as_witness(side.task, witness))
        lineage = witnesses.lineage(witness, self.old.result, new.result, handed_over=True)
        if may_be_stored and (found := self.kept(subject, lineage)):
            return found.result
        self._fresh_old()
        handover = Handover(take_from=self._folder, lineage=lineage)
        if RESUMED in witness.ways:
            saved = Witness("old", witness.ways[:-1])
            if saved.ways and not self._restart_folder(saved.ways).exists():  # a stored run has left no checkpoint
                self._witness(saved, new, may_be_stored=False)
            handover = replace(handover, restart_in=self._restart_folder(saved.ways))
        elif witness.side == "old":
            handover = self._saving(handover, witness.ways)
        return self._run(subject, handover).result

    def _run(self, subject: Subject, handover: Handover, resolve: bool = False) -> Measured:
        task = replace(subject.task, handover=handover)
        return Measured(subject.project, subject.task, *measure(subject.project, task, self._terminal, resolve))

    def pair(self, new: Measured, timed: bool = True, places: bool = True, with_axes: bool = False) -> Pair:
        """Pairs `new` with OLD, and makes the further runs that their verdict needs."""
        pair = Pair(new.result.row.key, Facts.of(self.old.result), Facts.of(new.result), self._gates, in_upgrade=True)
        # What is allowed or fixed may depend on the module.
        places = places or bool(self._gates.allow) or self.old.result.row.status != "passed"
        pair = witnesses.with_witnesses(pair, lambda witness: self._witness(witness, new), places)
        if with_axes:
            pair = self._with_axes(pair, new)
        if timed and pair.trained and self._gates.time != "off":
            pair = replace(pair, turns=self._in_turns(new, self._gates.time))
        return pair

    def _with_axes(self, pair: Pair, new: Measured) -> Pair:
        """Has `parity` say which side is right, unless a check has said so."""
        comparison, sides = comparison_of(pair), (self.old, new)
        bearing = axes.bearing_on(comparison.differences[0]) if comparison and comparison.differences else ()
        if not bearing or any(side.result.row.phase == "numerics" for side in sides):
            return pair
        self._terminal.say(f"Trying {', '.join(bearing)} on both sides, to see which is correct", "bold")
        pair = replace(pair, parity=(self._parity(self.old, bearing), self._parity(new, bearing)))
        if (variation := axes.simpler_variation(pair)) is None:
            return pair
        self._terminal.say("NEW has fixed an axis. Comparing the two where OLD is correct too", "bold")
        old, now = (Subject(side.project, _varied(side.task, variation)) for side in sides)
        simpler = Pairing(old, now, Path(mkdtemp(dir=self._folder)), self._terminal, self.reuse, self._gates)
        pair = replace(pair, simpler=simpler.pair(simpler.follow(now), timed=False))
        return witnesses.with_witnesses(pair, lambda witness: self._witness(witness, new))

    def _parity(self, side: Subject, only: tuple[Axis, ...]) -> Result:
        cell = side.task.on(side.task.stack.variant(f"{side.task.stack.name}+axes"))
        task = ParityTask.of(cell, only=only, spared=SLOW_CHECKS, trusts_caches=False)
        found = stored(side.project, task)
        if found and found[0].row.status not in ("error", "skipped") and self.reuse.takes(found[0].row):
            return found[0]
        return measure(side.project, task, self._terminal)[0]

    def _in_turns(self, new: Subject, limit: float) -> Turns:
        """These runs are not stored: a time holds only beside its neighbours."""
        times: tuple[list[float], list[float]] = [], []
        while not cost.is_decided(Turns(*times), limit):
            for subject, own in zip((self.old_subject, new), times, strict=True):
                name = names.run(subject.task.key, subject.task.stack.trial)
                with self._terminal.progress(f"{name}, timing {len(own) + 1}") as progress:
                    result = TaskRun(subject.project, subject.task, Installing(), Log(), progress).run()
                interrupts.check()
                if not (seconds := cost.settled_seconds(result)):
                    return Turns([], [])
                own.append(statistics.median(seconds))
        return Turns(*times)


def _varied(task: TrainingTask, variation: Variation) -> TrainingTask:
    return replace(task.on(task.stack.variant(f"{task.stack.name}+simpler")), variation=variation, spared=SLOW_CHECKS)


def _newest(subject: Subject) -> Measured | None:
    found = stored(subject.project, subject.task)
    return found and Measured(subject.project, subject.task, *found)


def _mark(old: Measured) -> str:
    """A digest that is equal for two runs of OLD if they would hand over the same."""
    result = old.result
    inputs = sorted((each.kind, each.name, each.digest) for each in result.inputs if each.kind != "local file")
    return digest([witnesses.mark(result), inputs, old.packages])
