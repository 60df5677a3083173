"""The losses and norms of two runs, step by step, for where their traces can't be held to the noise."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from zeromatrix.comparison.excuses import Excuses
from zeromatrix.comparison.statements import Difference, Link, Position
from zeromatrix.model.differences import DifferenceKind
from zeromatrix.model.records import Result, Step

SERIES: dict[str, tuple[DifferenceKind, Link]] = {
    "loss": ("loss", Link.LOSS),
    "grad_norm": ("gradient", Link.AUTOGRAD_GRAD),
    "used_norm": ("gradient", Link.OPTIMIZER_GRAD),
    "update_norm": ("update", Link.UPDATE),
}
# What a user calls each column of steps.csv.
SERIES_NAMES = {
    "loss": "loss",
    "grad_norm": "gradient norm",
    "used_norm": "gradient norm at the optimizer",
    "update_norm": "update norm",
}
# Near zero, a figure is judged against this share of its series' largest.
FLOOR = 0.1
# A factor nearer to 1 than this is rounding.
LEAST_FACTOR = 0.01


class StepValues(NamedTuple):
    step: int
    old: float
    new: float


@dataclass(frozen=True)
class Series:
    name: str
    points: list[StepValues]

    def distances(self) -> Iterator[tuple[StepValues, float]]:
        floor = FLOOR * max((abs(point.old) for point in self.points), default=0)
        for point in self.points:
            gap, size = abs(point.new - point.old), max(abs(point.old), floor)
            if size:
                yield point, gap / size
            elif gap:
                yield point, math.inf

    @property
    def factor(self) -> float | None:
        """NEW over OLD, if that is not 1, and much the same at every step."""
        ratios = [point.new / point.old for point in self.points if point.old]
        if len(ratios) < 2 or not all(0 < ratio < math.inf for ratio in ratios):
            return None
        middle = statistics.median(ratios)
        spread = max(abs(math.log(ratio / middle)) for ratio in ratios)
        is_steady = abs(middle - 1) > LEAST_FACTOR and spread <= min(abs(math.log(middle)) / 2, 0.2)
        return float(f"{middle:.3g}") if is_steady else None


def rates(step: Step) -> list[float]:
    return list(map(float, step.lr.split()))


def _series(old: Result, new: Result) -> list[Series]:
    by_name = {name: Series(name, []) for name in SERIES}
    for was, now in zip(old.steps, new.steps, strict=False):
        for name in SERIES:
            if None not in (values := (getattr(was, name), getattr(now, name))):
                by_name[name].points.append(StepValues(was.step, *values))
    return list(by_name.values())


def beyond_gate(old: Result, new: Result, gate: float, excuses: Excuses) -> list[Difference]:
    """Where each series first differs by more than `gate`, the earliest first. Allowed kinds are left out."""
    differences = []
    for figures in _series(old, new):
        kind, link = SERIES[figures.name]
        first = next(((point, distance) for point, distance in figures.distances() if distance > gate), None)
        if first and not excuses.allows(kind):
            point, distance = first
            steady = f", a steady factor of {figures.factor:g}" if figures.factor else ""
            text = (
                f"the {SERIES_NAMES[figures.name]} is {point.new:.3g} against OLD's {point.old:.3g} "
                f"at step {point.step}{steady}; the gate is {gate:g}"
            )
            figure = distance if math.isfinite(distance) else None
            differences.append(Difference(kind, "", Position(point.step, link), text, figure, gate, figures.factor))
    return sorted(differences, key=lambda difference: difference.position)


def ended_by_itself(result: Result) -> bool:
    """The probe may go on for a step that it can judge, so only a script that stops before its steps is short."""
    return result.row.kind == "script" and len(result.steps) < (result.row.steps or 0)


def later_lengths(old: Result, new: Result, have_ended: tuple[bool, bool]) -> Iterator[Difference]:
    """For two runs that were let go on beyond their measured steps."""
    was, now = len(old.steps), len(new.steps)
    name, shorter, has_ended = ("NEW", new, have_ended[1]) if now < was else ("OLD", old, have_ended[0])
    if was != now and has_ended and not ended_by_itself(shorter):
        yield _shorter(name, was, now)


def _shorter(name: str, was: int, now: int) -> Difference:
    text = f"{name} ends after step {min(was, now)}, where the other side goes on to at least step {max(was, now)}"
    return Difference("length", "", Position(min(was, now) + 1, Link.INPUT), text, now, was)


def lengths(old: Result, new: Result, before: int = 0) -> Iterator[Difference]:
    was, now = before + len(old.steps), before + len(new.steps)
    name, shorter = ("NEW", new) if now < was else ("OLD", old)
    if was != now and ended_by_itself(shorter):
        yield _shorter(name, was, now)
