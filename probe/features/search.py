"""Runs the cases, shrinks each that fails to its cause, and covers what the causes hid with further cases.

It is a pure function of the trials' outcomes. So after a crash it simply starts again, and is told those that it had.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from zeromatrix.protocol.features import AXES, features_in, spelled
from zeromatrix.protocol.trials import HANG, Trial

from ..base.stops import NotMeasured
from .cases import PLAIN, VALUES, Case, features_of, has, is_valid, name_of, simplest
from .covering import Combination, Table, combinations, cover

Try = Callable[[Case], Trial]
# Each round finds a new obstacle or is the last, so this only bounds a stack on which nearly everything fails.
ROUNDS = 8


@dataclass(frozen=True)
class Obstacle:
    """Features that together keep a case from passing."""

    features: Case
    outcome: Trial
    # The smallest case that shows it, with common values in the place of rarer ones, and that case's name as a cause.
    smallest: Case
    cause: str


@dataclass(frozen=True)
class Judged:
    case: Case
    outcome: Trial
    cause: str = ""


class Search:
    def __init__(self, table: Table, attempt: Try) -> None:
        self.table, self.attempt = table, attempt
        self.obstacles: list[Obstacle] = []
        self.judged: dict[str, Judged] = {}
        self.wanted = combinations(table)
        self.open = self.wanted

    def run(self) -> None:
        for stage in self.table["stage"]:
            plain = {**PLAIN, "stage": stage}
            self.judged[name_of(plain)] = self._judge(plain)
        for _ in range(ROUNDS):
            avoid = [obstacle.features for obstacle in self.obstacles]
            cases = [case for case in cover(self.open, self.table, avoid) if name_of(case) not in self.judged]
            if not cases:
                break
            for case in cases:
                self.judged[name_of(case)] = self._judge(case)
            passed = [self.judged[name_of(case)] for case in cases]
            held = [set(each.case.items()) for each in passed if each.outcome.status == "passed"]
            self.open = [each for each in self.open if not any(features.issuperset(each) for features in held)]
        # A cause is a case too, so that its own figure is on record.
        for obstacle in self.causes().values():
            self.judged[name_of(obstacle.smallest)] = Judged(obstacle.smallest, obstacle.outcome, obstacle.cause)

    def run_only(self, names: list[str]) -> None:
        """Tries these cases as they are. One without a stage is tried at every stage where it means something."""
        self.wanted = self.open = []
        for name in names:
            stages = ({"stage": stage, **features_in(name)} for stage in self.table["stage"])
            cases = list(filter(None, map(simplest, stages)))
            if not cases:
                raise NotMeasured(f"`cases` has {name}, but these features don't go together")
            for case in cases:
                outcome = self.attempt(case)
                cause = spelled(features_of(case)) if outcome.status == "failed" else ""
                self.judged[name_of(case)] = Judged(case, outcome, cause)
                self.obstacles.append(Obstacle(features_of(case), outcome, case, cause))

    def causes(self) -> dict[str, Obstacle]:
        return {each.cause: each for each in reversed(self.obstacles) if each.outcome.status == "failed"}

    def pairs(self) -> tuple[int, int]:
        """How many pairs this stack offers, and how many of them no passed case holds."""
        lacking = [each.features.items() for each in self.obstacles if each.outcome.status == "unsupported"]

        def is_offered(pair: Combination) -> bool:
            case = simplest(dict(pair))
            return case is not None and not any(has(case, features) for features in lacking)

        unproven = [is_offered(each) for each in self.open if len(each) == 3]
        return sum(len(each) == 3 for each in self.wanted) - unproven.count(False), unproven.count(True)

    def _judge(self, case: Case) -> Judged:
        met = [obstacle for obstacle in self.obstacles if has(case, obstacle.features.items())]
        for obstacle in met:
            if obstacle.outcome.symptom == HANG:  # each would wait out the whole time limit
                error = f"not run, as a case with {spelled(obstacle.features)} hangs"
                return Judged(case, replace(obstacle.outcome, error=error), obstacle.cause)
        outcome = self.attempt(case)
        if outcome.status in ("passed", "error"):
            return Judged(case, outcome)
        known = next((each for each in met if each.outcome.is_like(outcome)), None)
        if known is None:
            known = self._shrink(case, outcome)
            self.obstacles.append(known)
        return Judged(case, outcome, known.cause)

    def _shrink(self, case: Case, outcome: Trial) -> Obstacle:
        def shows(candidate: Case) -> bool:
            return is_valid(candidate) and self.attempt(candidate).is_like(outcome)

        # The same axes are often to blame as at another stage, or with another value.
        alike = (each.features for each in self.obstacles if each.outcome.is_like(outcome))
        guesses = (
            {**PLAIN, **{axis: case[axis] for axis in axes}} for axes in alike if set(axes) <= set(features_of(case))
        )
        own = smallest = shrunk(next(filter(shows, guesses), case), shows)
        if outcome.status == "unsupported":
            return Obstacle(features_of(own), self.attempt(own), own, "")
        for axis in AXES:
            common = {**smallest, axis: VALUES[axis, smallest[axis]].like}
            if common[axis] and shows(common):
                smallest = shrunk(common, shows)
        features = features_of(smallest)
        stages = [{**smallest, "stage": stage.name} for stage in AXES["stage"]]
        tried = [each for each in stages if is_valid(each) and self.attempt(each).status != "unsupported"]
        if len(features) > 1 and len(tried) > 1 and all(self.attempt(each).status == "failed" for each in tried):
            del features["stage"]
        return Obstacle(features_of(own), self.attempt(smallest), smallest, spelled(features))


def shrunk(case: Case, shows: Callable[[Case], bool]) -> Case:
    """Puts one axis after another back to its plain value, until none can be."""
    while True:
        before = case
        # The slow values go first, so that the other trials are quick.
        for axis in sorted(list(features_of(case))[1:], key=lambda axis: not VALUES[axis, case[axis]].apart):
            simpler = {**case, axis: PLAIN[axis]}
            if shows(simpler):
                case = simpler
        if case == before:
            return case
