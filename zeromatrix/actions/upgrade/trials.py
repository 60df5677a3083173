"""Runs mixed stacks, and says of each whether it shows one symptom."""

from collections.abc import Mapping
from dataclasses import replace

from zeromatrix.actions.upgrade.mixing import Mixer, Resolved, build, pin_texts
from zeromatrix.actions.upgrade.timing import timed_verdict
from zeromatrix.base.errors import StackFault
from zeromatrix.base.files import digest
from zeromatrix.base.text import counted, one_line, some
from zeromatrix.experiments.shows import Judgement, shows
from zeromatrix.experiments.spec import RunSpec, Side
from zeromatrix.experiments.upgrade import Upgrade
from zeromatrix.pages import names
from zeromatrix.pages.terminal import Terminal
from zeromatrix.protocol.checks import CHECKS, SLOW_CHECKS
from zeromatrix.verdict import cost
from zeromatrix.verdict.facts import Finding
from zeromatrix.verdict.failures import part_of


class Trials:
    """The trials of one search. `context` gives each its script and settings."""

    def __init__(self, upgrade: Upgrade, mixer: Mixer, context: Side, sought: Finding, terminal: Terminal) -> None:
        self._upgrade, self._mixer, self._context, self._sought = upgrade, mixer, context, sought
        self._terminal = terminal
        # By what was really installed: other pins may well resolve to the same.
        self._judgements: dict[str, Judgement] = {}
        self._installed: dict[frozenset[tuple[str, str]], Resolved | None] = {}

    def know(self, side: Resolved, judgement: Judgement) -> None:
        self._judgements[digest(side.labels)] = judgement

    def moved_by(self, pins: Mapping[str, str]) -> list[str]:
        """The packages that left OLD's versions in a trial that has been judged."""
        installed, old = self._installed.get(frozenset(pins.items())), self._mixer.old.labels
        return [name for name in self._mixer.candidates if installed and installed.labels.get(name) != old.get(name)]

    def judge(self, pins: Mapping[str, str], left: int) -> Judgement:
        """OLD's packages, but for `pins`. About `left` more trials will follow.

        Raises CouldNotTell where an index or this machine is at fault: stepping around that would blame a package.
        """
        key = frozenset(pins.items())
        if key in self._installed:
            installed = self._installed[key]
            return self._judgements[digest(installed.labels)] if installed else "not judged"
        named = some(pin_texts(pins)) or "OLD's packages"
        self._terminal.say(f"Trying {named}; then about {counted(left, 'trial')} left", "bold")
        mixed = self._mixer.mixed(self._context, self._mixer.old, pins)
        subject = replace(mixed, task=replace(mixed.task, spared=needless_checks(self._sought)))
        stored = self._upgrade.runs.stored_packages(RunSpec(subject, start=self._upgrade.old_run))
        try:
            with self._terminal.progress(names.run(subject.task.key, subject.task.stack.trial)) as progress:
                installed = Resolved(subject, stored or build(subject, progress).versions)
        except StackFault as error:
            self._installed[key] = None
            self._terminal.say(f"  not judged, as it can't be installed: {one_line(str(error))}", "not judged")
            return "not judged"
        self._installed[key] = installed
        if digest(installed.labels) not in self._judgements:
            self.know(installed, self._judgement(subject))
        judgement = self._judgements[digest(installed.labels)]
        self._terminal.say(f"  {judgement}", judgement)
        return judgement

    def _judgement(self, side: Side) -> Judgement:
        if self._sought.symptom == cost.TIME:
            verdict = timed_verdict(self._upgrade, side, self._terminal, explains=False)
        else:
            verdict = self._upgrade.verdict(side, explains=False, sought=self._sought)
        return shows(verdict, self._sought).judgement


def needless_checks(sought: Finding) -> frozenset[str]:
    """The slow ones that can't show the symptom. A trajectory needs all of its part, to tell another fault from it."""
    is_failure = sought.symptom[0] == "failed"
    needed = {sought.check} if is_failure else {name for name in CHECKS if part_of(name) == sought.part}
    return SLOW_CHECKS - needed
