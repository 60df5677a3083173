"""Where two trajectories part, and whether they had the same start, data and randomness."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from zeromatrix.model.records import Result, Step

# A cause comes before its effects, so that of those which part in one step the first is named.
SERIES = ("lr", "loss", "grad_norm", "used_norm", "update_norm")
# Near zero, a figure is judged against this share of its series' largest.
FLOOR = 0.1
# A factor nearer to 1 than this is rounding.
LEAST_FACTOR = 0.01
DATA_TOLERANCE = 1e-3


class Point(NamedTuple):
    step: int
    old: float
    new: float


@dataclass(frozen=True)
class Series:
    name: str
    points: list[Point]

    def first_over(self, limit: float) -> Point | None:
        floor = FLOOR * max((abs(point.old) for point in self.points), default=0)
        return next(
            (each for each in self.points if abs(each.new - each.old) > limit * max(abs(each.old), floor)), None
        )

    @property
    def factor(self) -> float | None:
        """NEW over OLD, if that is not 1, and much the same at every step."""
        ratios = [point.new / point.old for point in self.points if point.old]
        if len(ratios) < 2 or min(ratios) <= 0:
            return None
        middle = statistics.median(ratios)
        spread = max(abs(math.log(ratio / middle)) for ratio in ratios)
        is_steady = abs(middle - 1) > LEAST_FACTOR and spread <= min(abs(math.log(middle)) / 2, 0.2)
        return float(f"{middle:.3g}") if is_steady else None


def rates(step: Step) -> list[float]:
    return list(map(float, step.lr.split()))


def series(old: Result, new: Result) -> list[Series]:
    found = {name: Series(name, []) for name in SERIES}
    for was, now in zip(old.steps, new.steps, strict=False):
        groups = [sorted(rates(step)) for step in (was, now)]
        if len(groups[0]) != len(groups[1]):  # a release may drop an empty group, or split one
            groups = [each[:1] + each[-1:] for each in groups]
        found["lr"].points.extend(Point(was.step, *pair) for pair in zip(*groups, strict=False))
        for name in SERIES[1:]:
            if None not in (pair := (getattr(was, name), getattr(now, name))):
                found[name].points.append(Point(was.step, *pair))
    return list(found.values())


def partings(old: Result, new: Result, limit: float) -> list[tuple[Series, Point]]:
    """Each series that parts, with its first such step; the earliest comes first."""
    found = [(each, point) for each in series(old, new) if (point := each.first_over(limit))]
    return sorted(found, key=lambda parted: parted[1].step)


class Obstacle(NamedTuple):
    why: str
    mend: str


def obstacle(old: Result, new: Result) -> Obstacle | None:
    """What, apart from the stack, would make the two trajectories differ."""
    if old.conditions_of("weights") != new.conditions_of("weights"):
        return Obstacle("they start from different weights", "load the weights from a file, or seed them")
    was, now = old.conditions_of("data"), new.conditions_of("data")
    for name in (name for name in was if name in now):
        if step := _first_other_data(_numbers(was[name]), _numbers(now[name])):
            return Obstacle(
                f"the model's input {name} has other data from step {step} on",
                "seed the script and its sampler, and read the data from a file",
            )
    drawn = zip(*(side.conditions_of("random").get("", "").split() for side in (old, new)), strict=False)
    if step := next((at for at, marks in enumerate(drawn, 1) if "0" not in marks and marks[0] != marks[1]), None):
        return Obstacle(
            f"the randomness differs: the model draws other random numbers from step {step} on",
            "call torch.manual_seed before the first step, or turn dropout off",
        )
    return None


def data_were_seen(old: Result, new: Result) -> bool:
    return bool(old.conditions_of("data").keys() & new.conditions_of("data").keys())


def _numbers(text: str) -> list[float]:
    return list(map(float, text.split()))


def _first_other_data(old: Sequence[float], new: Sequence[float]) -> int | None:
    """Each step has a projection, and then a norm."""
    for at, (was, now) in enumerate(zip(old, new, strict=False)):
        step = at // 2
        if abs(was - now) > DATA_TOLERANCE * old[2 * step + 1]:
            return step + 1
    return None
