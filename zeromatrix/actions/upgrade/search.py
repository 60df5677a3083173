"""From a no-go to the packages and releases that cause it, and on to the newest pins that are go."""

from collections.abc import Sequence
from dataclasses import replace

from zeromatrix.actions.halving import narrow, releases_between, smallest_set
from zeromatrix.actions.upgrade.mixing import ABSENT, USUAL_SUSPECTS, Mixer, Resolved, as_version, pin_texts
from zeromatrix.actions.upgrade.timing import timed_verdict
from zeromatrix.actions.upgrade.trials import Trials
from zeromatrix.base import interrupts
from zeromatrix.base.errors import CouldNotTell
from zeromatrix.base.text import some
from zeromatrix.cells.definition import Definitions
from zeromatrix.environment import indexes
from zeromatrix.environment.recipe import find_site
from zeromatrix.experiments.spec import Measured, Side
from zeromatrix.experiments.upgrade import Upgrade
from zeromatrix.pages.terminal import Terminal
from zeromatrix.verdict.answer import Culprit, SearchResult, changes
from zeromatrix.verdict.facts import Finding
from zeromatrix.verdict.verdict import Verdict, joined

# Each round holds one more package back.
MOST_ROUNDS = 6
# Until a package's releases have been listed, its search is taken to need this many trials.
TRIALS_FOR_A_PACKAGE = 3


def search(upgrades: Sequence[Upgrade], news: Sequence[Measured], verdict: Verdict, terminal: Terminal) -> SearchResult:
    outcome = SearchResult(state="done")
    whole = [_mixer(upgrade, new) for upgrade, new in zip(upgrades, news, strict=True)]
    held_back: dict[str, str] = {}
    for _ in range(MOST_ROUNDS):
        sought = next((finding for finding in verdict.ranked if _is_new_fault(finding)), None)
        if sought is None:
            break
        at = next(at for at, new in enumerate(news) if new.result.row.key == sought.key)
        try:
            culprits, (package, label) = _Hunt(upgrades[at], news[at], sought, len(upgrades), terminal).run()
        except CouldNotTell as reason:
            interrupts.check()
            outcome.notes.append(f"The search ended without a culprit: {reason}.")
            return outcome
        outcome.culprits += culprits
        if any(finding.already_there for finding in verdict.findings):
            break
        held_back[package] = label
        terminal.say(f"Verifying NEW with {_listed(held_back)}; no trial is left if that is go", "bold")
        verdicts, news = [], []
        for upgrade, mixer in zip(upgrades, whole, strict=True):
            side = mixer.mixed(upgrade.new_side, mixer.new, _known_to(mixer, held_back))
            verdicts.append(timed_verdict(upgrade, side, terminal, explains=True))
            news = [*news, upgrade.measured(side)]
        verdict = joined(verdicts)
    if verdict.outcome == "go":
        return _with_pins(outcome, whole, news)
    if any(finding.already_there for finding in verdict.findings):
        outcome.notes.append("OLD has a fault of its own, so no pins between the two are go.")
    elif held_back:
        outcome.notes.append(f"NEW with {_listed(held_back)} is still {verdict.outcome}: {verdict.ranked[0].text}")
    return outcome


def _is_new_fault(finding: Finding) -> bool:
    return finding.level == "no-go" and bool(finding.symptom) and not finding.already_there


def _mixer(upgrade: Upgrade, new: Measured) -> Mixer:
    return Mixer(Resolved(upgrade.old, upgrade.old.packages), Resolved(new, new.packages))


def _known_to(mixer: Mixer, pins: dict[str, str]) -> dict[str, str]:
    """A workload with its own `install` has packages that the others lack."""
    return {name: label for name, label in pins.items() if name in mixer.old.versions or name in mixer.new.versions}


def _listed(pins: dict[str, str]) -> str:
    return " and ".join(pin_texts(pins))


def _with_pins(outcome: SearchResult, mixers: Sequence[Mixer], proven: Sequence[Measured]) -> SearchResult:
    pins: dict[str, str] = {}
    for mixer, measured in zip(mixers, proven, strict=True):
        differing = [change.name for change in changes(mixer.old.labels, mixer.new.labels)]
        pins |= {name: mixer.as_spelt(name, measured.packages[name]) for name in differing if name in measured.packages}
    mixer, fullest = max(zip(mixers, proven, strict=True), key=lambda both: len(both[1].packages))
    return replace(outcome, newest_go=pins, requirements=mixer.requirements_file(Resolved(fullest, fullest.packages)))


class _Hunt:
    """The search for one symptom, at one stage and with one workload."""

    def __init__(self, upgrade: Upgrade, new: Measured, sought: Finding, proofs: int, terminal: Terminal) -> None:
        if not (upgrade.old.packages and new.packages):
            raise CouldNotTell(f"{'NEW' if upgrade.old.packages else 'OLD'} can't be installed")
        self._mixer, self._sought, self._proofs = _mixer(upgrade, new), sought, proofs
        if not self._mixer.candidates:
            raise CouldNotTell("no package differs, so the cause is in the script, its config or the stack's settings")
        self._context: Side = upgrade.new_side
        self._trials = Trials(upgrade, self._mixer, self._context, sought, terminal)
        self._trials.know(self._mixer.new, "bad")
        if _without_packages(upgrade.old) == _without_packages(self._context):
            self._trials.know(self._mixer.old, "good")
            return
        # The script or the settings differ too. A script that was adapted to NEW may not run on OLD's packages at all.
        left = proofs + 2 * TRIALS_FOR_A_PACKAGE
        judgement = self._trials.judge({}, left)
        if judgement == "bad":
            raise CouldNotTell("OLD's packages show it too, so the cause is in the script, its config or the settings")
        if judgement == "not judged":
            self._context = upgrade.old
            self._trials = Trials(upgrade, self._mixer, self._context, sought, terminal)
            self._trials.know(self._mixer.old, "good")
            if self._trials.judge(self._at_new(self._mixer.candidates), left) != "bad":
                raise CouldNotTell("neither side's script runs on both sides' packages and shows it")

    def _at_new(self, names: Sequence[str] | frozenset[str]) -> dict[str, str]:
        return {name: self._mixer.new.labels.get(name, ABSENT) for name in self._mixer.candidates if name in names}

    def run(self) -> tuple[list[Culprit], tuple[str, str]]:
        """The culprits, and the one to hold back at the least loss, with its version."""
        names = self._packages(self._mixer.candidates)
        culprits = [self._release(name, names) for name in names]
        cheapest = min(culprits, key=lambda costed: costed[1])[0]
        return [culprit for culprit, _ in culprits], (cheapest.package, cheapest.last_good)

    def _packages(self, names: Sequence[str]) -> list[str]:
        later = self._proofs + TRIALS_FOR_A_PACKAGE
        likely = sum(name in USUAL_SUSPECTS for name in names)
        culprits = smallest_set(
            names, lambda moved, left: self._trials.judge(self._at_new(moved), left + later), likely
        )
        judgement = self._trials.judge(self._at_new(culprits), later)
        if judgement != "bad":
            why = "didn't show it again" if judgement == "good" else "could not be judged apart from the rest"
            raise CouldNotTell(f"NEW's {some(culprits)} {why}")
        # They may only have brought the true culprit with them.
        brought = [name for name in self._trials.moved_by(self._at_new(culprits)) if name not in culprits]
        if brought and self._trials.judge(self._at_new(brought), later) == "bad":
            moved = self._trials.moved_by(self._at_new(brought))
            if not set(culprits) & set(moved):
                return self._packages(brought)
        return culprits

    def _release(self, name: str, names: Sequence[str]) -> tuple[Culprit, int]:
        """Finds a package's first bad release, and how many releases are lost by holding it back."""
        partners = [other for other in names if other != name]
        ladder = self._ladder(name)
        later = self._proofs + TRIALS_FOR_A_PACKAGE * (len(names) - names.index(name) - 1)
        pins = self._at_new(partners)
        low, high = narrow(
            0, len(ladder) - 1, lambda at, left: self._trials.judge({name: ladder[at], **pins}, left + later)
        )
        suspects = ladder[low + 1 : high]
        # Unless the others are good without it, it may only be unable to go without them.
        proven = not partners or self._trials.judge(pins, later) == "good"
        culprit = Culprit(name, ladder[low], ladder[high], self._sought.text, suspects, partners, proven)
        return culprit, len(ladder) - low

    def _ladder(self, name: str) -> list[str]:
        mixer, context = self._mixer, self._context
        ends = [side.labels.get(name, ABSENT) for side in (mixer.old, mixer.new)]
        good, bad = map(as_version, ends)
        if not (good and bad) or mixer.old.located(name) or mixer.new.located(name):
            return ends
        python = find_site(context.task).python.version
        released = indexes.released_versions(context.project.matrix, name, mixer.index_of(name), python, mixer.options)
        return [ends[0], *map(str, releases_between(released, good, bad)[1:-1]), ends[1]]


def _without_packages(subject: Side) -> str:
    task = subject.task
    return Definitions(subject.project).of(task.on(replace(task.stack, install_steps=(), held={})))
