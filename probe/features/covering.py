"""Chooses few cases that hold every pair of values at every stage, and some triples. It is the same on every stack."""

from __future__ import annotations

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from zeromatrix.protocol.features import AXES, TRIPLES, WITH_ACCUMULATION

from .cases import PLAIN, VALUES, Case, Feature, has, is_valid, simplest

# The stage, then two or three features that one case must hold together.
Combination = tuple[Feature, ...]
Table = dict[str, list[str]]


def narrowed(only: Mapping[str, Sequence[str]], builds: bool) -> Table:
    """The values to try. Every axis but the stage keeps its plain value, as shrinking ends there."""
    return {
        axis: [
            value.name
            for value in values
            if (value.name in only.get(axis, [value.name]) and (builds or not value.op))
            or (axis != "stage" and value.name == PLAIN[axis])
        ]
        for axis, values in AXES.items()
    }


def combinations(table: Table) -> list[Combination]:
    """All that can be had in a valid case."""
    features = {axis: [(axis, name) for name in names] for axis, names in table.items()}
    common = {axis: [each for each in found if not VALUES[each].apart] for axis, found in features.items()}
    accumulating = common["accumulation"][1:]
    products = [
        *([features[one], features[other]] for one, other in itertools.combinations(list(AXES)[1:], 2)),
        *([accumulating, common[one], common[other]] for one, other in itertools.combinations(WITH_ACCUMULATION, 2)),
        *([common[axis] for axis in axes] for axes in TRIPLES),
    ]
    # Those of the longest axes are the hardest to fit in, so they come first.
    products.sort(key=lambda product: -math.prod(map(len, product)))
    every = (
        each for stage in features["stage"] for product in products for each in itertools.product([stage], *product)
    )
    return [each for each in every if _within(simplest(dict(each)), table)]


def _within(case: Case | None, table: Table) -> bool:
    return case is not None and all(name in table[axis] for axis, name in case.items())


def cover(wanted: Iterable[Combination], table: Table, avoid: Sequence[Case] = ()) -> list[Case]:
    """Cases that hold the combinations, but none of the sets of features in `avoid`."""
    stages: dict[Feature, list[Combination]] = defaultdict(list)
    for combination in wanted:
        stages[combination[0]].append(combination[1:])
    return [case for stage, found in stages.items() for case in _Stage(stage, found, table, avoid).cases()]


class _Stage:
    def __init__(self, stage: Feature, wanted: list[Combination], table: Table, avoid: Sequence[Case]) -> None:
        self.stage, self.table = stage, table
        self.avoid = [features.items() for features in avoid if features.get("stage", stage[1]) == stage[1]]
        # Common values first, and compiled ones last: leaving those out changes no earlier case.
        self.wanted = sorted(wanted, key=_lateness)
        self.open: dict[Feature, set[Combination]] = defaultdict(set)
        for combination in wanted:
            for feature in combination:
                self.open[feature].add(combination)
        # Of the generator's methods, only random() is promised to stay the same in every Python.
        self.chance = random.Random(int(stage[1])).random

    def cases(self) -> list[Case]:
        cases = []
        for seed in self.wanted:
            case = simplest(dict([self.stage, *seed])) if seed in self.open[seed[0]] else None
            if case is None or not self._allowed(case):
                continue
            self._fill(case, {"stage", *dict(seed)})
            cases.append(case)
            for feature in case.items():
                self.open[feature] = {each for each in self.open[feature] if not has(case, each)}
        return cases

    def _allowed(self, case: Case) -> bool:
        return is_valid(case) and not any(has(case, features) for features in self.avoid)

    def _fill(self, case: Case, fixed: set[str]) -> None:
        """Gives each free axis the value that closes the most combinations; between equals, the weights draw lots."""
        for axis in sorted((axis for axis in AXES if axis not in fixed), key=lambda axis: -len(AXES[axis])):
            fixed.add(axis)
            settled = {feature for feature in case.items() if feature[0] in fixed and feature[0] != axis}
            scores = {}
            for name in self.table[axis]:
                value = VALUES[axis, name]
                if not value.apart or name == case[axis]:
                    held = settled | {(axis, name)}
                    closed = sum(map(held.issuperset, self.open[axis, name]))
                    scores[name] = (closed, self.chance() ** (1 / value.weight))
            ranked = sorted(scores, key=scores.__getitem__, reverse=True)
            case[axis] = next(name for name in ranked if self._allowed({**case, axis: name}))


def _lateness(combination: Combination) -> tuple[bool, int]:
    """Sorts those of common values first, then those with a value that stands apart, and compiled ones last."""
    apart = [feature[0] for feature in combination if VALUES[feature].apart]
    return "compile" in apart, -len(apart) if "compile" in apart else min(len(apart), 1)
