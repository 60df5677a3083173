"""Runs mixed stacks, and says of each whether it shows one symptom."""

from collections.abc import Mapping
from dataclasses import replace

from zeromatrix.actions.halving import Judgement
from zeromatrix.actions.sides.subject import Measured, Subject
from zeromatrix.actions.upgrade.mixing import Mixer, Resolved, build, pin_texts
from zeromatrix.actions.upgrade.pairing import Pairing
from zeromatrix.base.errors import StackFault
from zeromatrix.base.files import digest
from zeromatrix.base.text import counted, one_line, some
from zeromatrix.pages import names
from zeromatrix.pages.terminal import Terminal
from zeromatrix.protocol.checks import CHECKS, SLOW_CHECKS
from zeromatrix.verdict import cost
from zeromatrix.verdict.facts import Finding, Pair
from zeromatrix.verdict.failures import part_of
from zeromatrix.verdict.rules import judge


class Trials:
    """The trials of one search. `context` gives each its script and settings."""

    def __init__(self, pairing: Pairing, mixer: Mixer, context: Subject, sought: Finding, terminal: Terminal) -> None:
        self._pairing, self._mixer, self._context, self._sought = pairing, mixer, context, sought
        self._terminal = terminal
        # By what was really installed: other pins may well resolve to the same.
        self._judgements: dict[str, Judgement] = {}
        self._installed: dict[frozenset[tuple[str, str]], Resolved | None] = {}

    def know(self, side: Resolved, judgement: Judgement) -> None:
        self._judgements[digest(side.labels)] = judgement

    def moved_by(self, pins: Mapping[str, str]) -> list[str]:
        """The packages that left OLD's versions in a trial that has been judged."""
        found, old = self._installed.get(frozenset(pins.items())), self._mixer.old.labels
        return [name for name in self._mixer.candidates if found and found.labels.get(name) != old.get(name)]

    def judge(self, pins: Mapping[str, str], left: int) -> Judgement:
        """OLD's packages, but for `pins`. About `left` more trials will follow.

        Raises CouldNotTell where an index or this machine is at fault: stepping around that would blame a package.
        """
        key = frozenset(pins.items())
        if key in self._installed:
            found = self._installed[key]
            return self._judgements[digest(found.labels)] if found else "not judged"
        named = some(pin_texts(pins)) or "OLD's packages"
        self._terminal.say(f"Trying {named}; then about {counted(left, 'trial')} left", "bold")
        mixed = self._mixer.mixed(self._context, self._mixer.old, pins)
        subject = replace(mixed, task=replace(mixed.task, spared=needless_checks(self._sought)))
        kept = self._pairing.kept(subject)
        try:
            with self._terminal.progress(names.run(subject.task.key, subject.task.stack.trial)) as progress:
                found = Resolved(subject, kept.packages if kept else build(subject, progress).versions)
        except StackFault as error:
            self._installed[key] = None
            self._terminal.say(f"  not judged, as it can't be installed: {one_line(str(error))}", "not judged")
            return "not judged"
        self._installed[key] = found
        if digest(found.labels) not in self._judgements:
            self.know(found, self._judgement(self._pairing.follow(subject)))
        judgement = self._judgements[digest(found.labels)]
        self._terminal.say(f"  {judgement}", judgement)
        return judgement

    def _judgement(self, measured: Measured) -> Judgement:
        return shows(self._pairing.pair(measured, timed=self._sought.symptom == cost.TIME, places=False), self._sought)


def needless_checks(sought: Finding) -> frozenset[str]:
    """The slow ones that can't show the symptom. A trajectory needs all of its part, to tell another fault from it."""
    is_failure = sought.symptom[0] == "failed"
    needed = {sought.check} if is_failure else {name for name in CHECKS if part_of(name) == sought.part}
    return SLOW_CHECKS - needed


def _hides(finding: Finding, sought: Finding) -> bool:
    is_earlier = finding.difference and sought.difference and finding.difference.position <= sought.difference.position
    return finding.level == "no-go" and bool(is_earlier)


def shows(pair: Pair, sought: Finding) -> Judgement:
    """A trial is good only if it got far enough to have shown the symptom."""
    assert pair.new is not None
    row, findings = pair.new.row, [each for each in judge([pair]).findings if not each.already_there]
    same = any(each.level == "no-go" and each.symptom == sought.symptom for each in findings)
    if sought.symptom[0] == "failed":
        check = sought.symptom[2]
        trained = row.status in ("passed", "xfailed") or (
            row.status == "failed" and row.phase in ("numerics", "checkpoint")
        )
        cleared = pair.new.checks.get(check) == "passed" if check in CHECKS else trained
        return "bad" if same else "good" if cleared else "not judged"
    # A wrong gradient moves the trajectory too, but is another fault.
    hiding = [each for each in findings if each.symptom[:1] == ("failed",) and each.part in ("training", sought.part)]
    if hiding or pair.trained is None:
        return "not judged"
    # Another difference hides whatever would have come after it.
    doubted = any(
        each.part == sought.part and (each.level == "could-not-tell" or _hides(each, sought)) for each in findings
    )
    return "bad" if same else "not judged" if doubted else "good"
