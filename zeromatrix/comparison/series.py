"""Compares two runs by five figures of each step. That is all that a row without a trace has."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from zeromatrix.comparison.excuses import Excuses
from zeromatrix.comparison.statements import (
    END,
    Agreement,
    Compared,
    Difference,
    Doubt,
    Link,
    NotCompared,
    Position,
    Remark,
    Statement,
)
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
DATA_TOLERANCE, RATE_TOLERANCE = 1e-3, 1e-4
# With the same weights, data and model, the first losses lie no further apart.
FIRST_LOSS_TOLERANCES = {"fp32": 1e-4, "bf16": 4e-3, "fp16": 1e-3}


class Point(NamedTuple):
    step: int
    old: float
    new: float


@dataclass(frozen=True)
class Series:
    name: str
    points: list[Point]

    def distances(self) -> Iterator[tuple[Point, float]]:
        floor = FLOOR * max((abs(point.old) for point in self.points), default=0)
        for point in self.points:
            gap, size = abs(point.new - point.old), max(abs(point.old), floor)
            yield point, gap / size if size else math.inf if gap else 0.0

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


def _series(old: Result, new: Result) -> list[Series]:
    found = {name: Series(name, []) for name in SERIES}
    for was, now in zip(old.steps, new.steps, strict=False):
        for name in SERIES:
            if None not in (values := (getattr(was, name), getattr(now, name))):
                found[name].points.append(Point(was.step, *values))
    return list(found.values())


def beyond_gate(old: Result, new: Result, gate: float, excuses: Excuses) -> list[Difference]:
    """Where each series first differs by more than `gate`, the earliest first. Allowed kinds are left out."""
    found = []
    for each in _series(old, new):
        kind, link = SERIES[each.name]
        first = next(((point, distance) for point, distance in each.distances() if distance > gate), None)
        if first and not excuses.allows(kind):
            point, distance = first
            steady = f", a steady factor of {each.factor:g}" if each.factor else ""
            text = (
                f"the {SERIES_NAMES[each.name]} is {point.new:.3g} against OLD's {point.old:.3g} at step {point.step}"
                f"{steady}; the gate is {gate:g}"
            )
            figure = distance if math.isfinite(distance) else None
            found.append(Difference(kind, "", Position(point.step, link), text, figure, gate, each.factor))
    return sorted(found, key=lambda difference: difference.position)


def lengths(old: Result, new: Result, before: int = 0) -> Iterator[Difference]:
    """The probe may go on for a step that it can judge, so only a script that ends by itself is too short."""
    was, now = before + len(old.steps), before + len(new.steps)
    name, shorter = ("NEW", new) if now < was else ("OLD", old)
    if was != now and shorter.row.kind == "script" and len(shorter.steps) < (shorter.row.steps or 0):
        text = f"{name} ends after step {min(was, now)}, where the other side goes on to at least step {max(was, now)}"
        yield Difference("length", "", Position(min(was, now) + 1, Link.INPUT), text, now, was)


@dataclass(frozen=True)
class SeriesBasis:
    old: Result
    new: Result
    excuses: Excuses

    def causes(self) -> Iterator[Statement]:
        yield NotCompared(
            "tensor by tensor", "a row has no trace, so only losses, norms and learning rates were compared"
        )
        yield from self._rates()
        yield from lengths(self.old, self.new)
        starts = [side.conditions_of("weights") for side in (self.old, self.new)]
        if not all(start or side.trace for start, side in zip(starts, (self.old, self.new), strict=True)):
            yield Doubt("start", "a side has no trace, and its initial weights were not seen")
        elif all(starts) and starts[0] != starts[1]:
            yield Doubt("start", "they start from different weights; load the weights from a file, or seed them")
        was, now = self.old.conditions_of("data"), self.new.conditions_of("data")
        for name in (name for name in was if name in now):
            if step := _first_other_data(_numbers(was[name]), _numbers(now[name])):
                yield Doubt(
                    "data",
                    f"the model's input {name} has different data from step {step} on",
                    Position(step, Link.INPUT),
                )
                break

    def _rates(self) -> Iterator[Difference]:
        for was, now in zip(self.old.steps, self.new.steps, strict=False):
            groups = [sorted(set(rates(step))) for step in (was, now)]  # a release may drop a group, or split one
            pairs = [(each[0], each[-1]) for each in groups if each]
            for before, after in zip(*pairs, strict=True) if len(pairs) == 2 else ():
                if not math.isclose(before, after, rel_tol=RATE_TOLERANCE):
                    kind: DifferenceKind = "settings" if was.step == 1 else "schedule"
                    text = f"the learning rate is {after:.4g} against OLD's {before:.4g} at step {was.step}"
                    factor = float(f"{after / before:.3g}") if before else None
                    position = Position(was.step, Link.UPDATE)
                    yield Difference(kind, "lr" * (was.step == 1), position, text, after, before, factor)
                    return

    def effects(self, horizon: Position) -> Iterator[Statement]:
        old, new, gate = self.old, self.new, self.excuses.gate
        assert gate is not None
        every = _series(old, new)
        if lacking := [each.name for each in every if not each.points and self._was_asked_for(each.name)]:
            yield Doubt(None, f"one side did not record its {SERIES_NAMES[lacking[0]]}", END)
        if doubt := self._doubt(every):
            yield doubt
        elif diverged := [each for each in beyond_gate(old, new, gate, self.excuses) if each.position < horizon]:
            yield diverged[0]
        else:
            yield from (Compared(SERIES[each.name][0]) for each in every if each.points and horizon == END)
            yield from _steady(every) if horizon == END else ()
            yield Agreement(f"the loss and the norms of the gradient and the update stay within {gate:g} of OLD's")

    def _was_asked_for(self, name: str) -> bool:
        """Such a row has the gradient's norms only where its `gradients` check ran."""
        checks = [each for side in (self.old, self.new) for each in side.checks if each.name == "gradients"]
        return SERIES[name][0] != "gradient" or all(each.status != "skipped" for each in checks)

    def _doubt(self, every: Sequence[Series]) -> Doubt | None:
        drawn = zip(*(side.conditions_of("random").get("", "").split() for side in (self.old, self.new)), strict=False)
        if step := next((at for at, marks in enumerate(drawn, 1) if "0" not in marks and marks[0] != marks[1]), None):
            return Doubt(
                "forward", f"the model draws different random numbers from step {step} on; run both sides again"
            )
        first = next((distance for point, distance in every[0].distances() if point.step == 1), 0.0)
        if first <= FIRST_LOSS_TOLERANCES.get(self.old.row.dtype, 0):
            return None
        if not self.old.conditions_of("data").keys() & self.new.conditions_of("data").keys():
            return Doubt("data", "the first losses differ, and so may the weights or the data; run both sides again")
        if self.excuses.fixes and all(fix.link > Link.LOSS for fix in self.excuses.fixes):
            return Doubt("loss", f"the first losses differ by {first:.2%}, which the fix doesn't explain")
        return None


def _steady(every: Sequence[Series]) -> Iterator[Remark]:
    """One remark for the series that share a factor."""
    shared: dict[float, list[str]] = {}
    for each in every:
        if factor := each.factor:
            near = next((other for other in shared if abs(other / factor - 1) < 0.015), factor)
            shared.setdefault(near, []).append(f"the {SERIES_NAMES[each.name]}")
    for factor, names in shared.items():
        yield Remark(f"a steady factor of {factor:g} in {' and '.join(names)}, which is within the gate", factor)


def _numbers(text: str) -> list[float]:
    return list(map(float, text.split()))


def _first_other_data(old: Sequence[float], new: Sequence[float]) -> int | None:
    """Each step has a projection, and then a norm."""
    for at, (was, now) in enumerate(zip(old, new, strict=False)):
        step = at // 2
        if abs(was - now) > DATA_TOLERANCE * old[2 * step + 1]:
            return step + 1
    return None
