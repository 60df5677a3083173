"""A report as one page with no script and nothing to load, and the geometry of its pictures."""

import math
from typing import NamedTuple

from zeromatrix.base.text import displayed
from zeromatrix.comparison.trace import percent
from zeromatrix.pages import templates
from zeromatrix.pages.answers.curves import Curve, Points
from zeromatrix.pages.answers.layers import Layer, Layers
from zeromatrix.pages.answers.report import SYMBOLS, Report
from zeromatrix.store.runs import now

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 300, 150, 66, 10, 10, 126
# An axis spans at least this share of its values, or rounding would look like a difference.
LEAST_SPAN = 0.1
# A longer line has no dots, and keeps only the ends and the extremes of this many stretches.
MOST_DOTS, STRETCHES = 24, 120
MOST_BARS, MOST_DECADES, MOST_TICKS = 120, 9, 5


class Plot(NamedTuple):
    title: str
    low: float
    high: float
    first_step: int
    last_step: int
    # For the first and the second run, each point's step, value, x and y.
    lines: dict[str, list[tuple[int, float, float, float]]]
    has_dots: bool


class Bar(NamedTuple):
    """Heights are shares of the picture's, in percent."""

    layer: Layer
    height: float
    noise: float
    limit: float


class Strip(NamedTuple):
    bars: list[Bar]
    ticks: list[tuple[str, float]]


def _thinned(points: Points) -> list[int]:
    steps = sorted(points)
    size = math.ceil(len(steps) / STRETCHES) or 1
    stretches = (steps[at : at + size] for at in range(0, len(steps), size))
    kept = {pick(own, key=points.__getitem__) for own in stretches for pick in (min, max)}
    return sorted(kept | {*steps[:1], *steps[-1:]})


def _plot(curve: Curve) -> Plot:
    steps, values = curve.steps, [value for side in curve.sides for value in side.values()]
    margin = max(LEAST_SPAN * (max(map(abs, values)) or 1) - (max(values) - min(values)), 0) / 2
    low, high = min(values) - margin, max(values) + margin

    def placed(step: int, value: float) -> tuple[int, float, float, float]:
        x = LEFT + (WIDTH - LEFT - RIGHT) * (step - steps[0]) / max(steps[-1] - steps[0], 1)
        return step, value, round(x, 1), round(BOTTOM - (BOTTOM - TOP) * (value - low) / (high - low), 1)

    sides = zip(("old", "new"), curve.sides, strict=True)
    lines = {name: [placed(step, side[step]) for step in _thinned(side)] for name, side in sides if side}
    return Plot(curve.title, low, high, steps[0], steps[-1], lines, len(steps) <= MOST_DOTS)


def _strip(layers: Layers) -> Strip:
    """A logarithmic axis in whole decades, as a fault may be a million times the noise."""
    shown = layers.binned(MOST_BARS)
    values = [value for each in shown for value in each[1:] if 0 < value < math.inf] or [1.0]
    top = math.floor(math.log10(max(values))) + 1
    bottom = max(math.ceil(math.log10(min(values)) - 0.3) - 1, top - MOST_DECADES)

    def height(value: float) -> float:
        if not math.isfinite(value):
            return 100
        return round(100 * max(math.log10(value) - bottom, 0) / (top - bottom), 1) if value else 0

    decades = range(top, bottom - 1, -math.ceil((top - bottom + 1) / MOST_TICKS))
    bars = [Bar(each, *map(height, (each.figure, each.noise, each.limit))) for each in shown]
    return Strip(bars, [(percent(10.0**each), height(10.0**each)) for each in decades])


def render(report: Report) -> str:
    box = {"width": WIDTH, "height": HEIGHT, "left": LEFT, "right": WIDTH - RIGHT, "top": TOP, "bottom": BOTTOM}
    template = templates.environment().get_template("answer.html")
    helpers = {"plot_of": _plot, "strip_of": _strip, "percent": percent}
    return displayed(template.render(report=report, box=box, symbols=SYMBOLS, today=now()[:10], **helpers))
