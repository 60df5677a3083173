"""The loss and the norms of two runs step by step, and the whole learning rate schedule of each."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from zeromatrix.comparison import series, settings
from zeromatrix.comparison.compare import Comparison
from zeromatrix.comparison.trace import Array, Damaged, opened
from zeromatrix.model.records import Result, Step

RATE, SCHEDULE = "learning rate", "learning rate schedule"
Points = dict[int, float]


class Curve(NamedTuple):
    title: str
    # For each of the two runs, its value at each step.
    sides: tuple[Points, Points]

    @property
    def steps(self) -> list[int]:
        return sorted({*self.sides[0], *self.sides[1]})

    def telling_steps(self, most: int) -> list[int]:
        """Evenly spread, but with each side's peak and end and the widest gap, where a schedule changes."""
        steps, (old, new) = self.steps, self.sides
        if len(steps) <= most:
            return steps
        marks = {
            steps[0],
            *(mark for side in self.sides if side for mark in (max(side, key=side.__getitem__), max(side))),
        }
        if common := sorted(old.keys() & new.keys()):
            marks.add(max(common, key=lambda step: abs(old[step] - new[step])))
        spread = np.linspace(0, len(steps) - 1, max(most - len(marks), 0) + 2)[1:-1]
        return sorted(marks | {steps[round(at)] for at in spread})


def curves(found: Comparison) -> list[Curve]:
    if found.runs is None:
        return []
    (old, new), shift = found.runs, found.resumed_after
    every = [
        Curve(title, (_points(old.steps, name, 0), _points(new.steps, name, shift)))
        for name, title in series.SERIES_NAMES.items()
    ]
    unclipped, clipped = (each for each in every if each.title.startswith("gradient norm"))
    if all(map(_is_same, unclipped.sides, clipped.sides)):
        every.remove(clipped)
    every.append(
        _schedule(old, new, shift) or Curve(RATE, (_points(old.steps, "lr", 0), _points(new.steps, "lr", shift)))
    )
    return [each for each in every if any(each.sides)]


def _points(steps: Sequence[Step], name: str, shift: int) -> Points:
    values = (max(series.rates(step), default=None) if name == "lr" else getattr(step, name) for step in steps)
    pairs = zip(steps, values, strict=True)
    return {step.step + shift: value for step, value in pairs if value is not None and np.isfinite(value)}


def _is_same(one: Points, other: Points) -> bool:
    return one.keys() == other.keys() and np.allclose(list(one.values()), list(other.values()), rtol=0.01, atol=0)


def _schedule(old: Result, new: Result, shift: int) -> Curve | None:
    """That of the parameter group in which the two are furthest apart, if it goes beyond the steps that ran."""
    groups = []
    with suppress(Damaged):
        engines = [opened(side.trace).engines for side in (old, new) if side.trace]
        for was, now in zip(*engines, strict=False) if len(engines) == 2 else ():
            if "settings" in was.tables and "settings" in now.tables and "schedule" in {*was.tables, *now.tables}:
                groups += [(own, other) for _, own, other in settings.rates_of_groups(was, now.resumed_after(shift))]
    if not groups:
        return None
    before, after = (
        {step: rate for step, rate in zip(steps.tolist(), rates.tolist(), strict=True) if np.isfinite(rate)}
        for steps, rates in max(groups, key=lambda sides: (_gap(*sides), sides[0][1].max()))
    )
    return Curve(SCHEDULE, (before, after))


def _gap(old: tuple[Array, Array], new: tuple[Array, Array]) -> float:
    _, before, after = np.intersect1d(old[0], new[0], return_indices=True)
    return float(np.abs(old[1][before] - new[1][after]).max(initial=0))


def tables(every: Sequence[Curve], names: tuple[str, str], most: int) -> list[tuple[list[str], list[list[str]]]]:
    """The header and the rows of a table for the steps that ran, and of one for the schedule."""
    found = []
    for own in ([each for each in every if each.title != SCHEDULE], [each for each in every if each.title == SCHEDULE]):
        if own:
            steps = own[0].telling_steps(most)
            rows = [
                [f"{each.title}, {name}", *(f"{side[step]:.3g}" if step in side else "-" for step in steps)]
                for each in own
                for name, side in zip(names, each.sides, strict=True)
            ]
            found.append((["step", *map(str, steps)], rows))
    return found
