"""Each tensor's or module's difference against the noise, reduced so that a thousand still read as one picture."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from zeromatrix.base.text import counted
from zeromatrix.comparison.compare import Comparison
from zeromatrix.comparison.statements import Link, Position
from zeromatrix.comparison.trace import percent
from zeromatrix.pages.answers.chain import first_difference

TITLES = {
    Link.FORWARD: "Output of each module",
    Link.AUTOGRAD_GRAD: "Gradient of each tensor",
    Link.OPTIMIZER_GRAD: "Gradient that the optimizer got for each tensor",
    Link.UPDATE: "Update of each tensor",
}
LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
GROUPS_SHOWN = 5
# In text, a bar shows the first of these multiples of the limit that its figure doesn't exceed.
BARS = {0.2: "▁", 1: "▂", 3: "▅", 10: "▆", 100: "▇", math.inf: "█"}
BARS_LEGEND = "▁▂ within the limit, ▅▆▇█ over 1, 3, 10 and 100 times the limit"


class Layer(NamedTuple):
    name: str
    figure: float
    noise: float
    limit: float

    @property
    def ratio(self) -> float:
        if not self.limit:
            return math.inf if self.figure else 0.0
        ratio = self.figure / self.limit
        return math.inf if math.isnan(ratio) else ratio

    @property
    def is_beyond(self) -> bool:
        return self.ratio > 1


@dataclass(frozen=True)
class Layers:
    position: Position
    every: Sequence[Layer]

    @property
    def noun(self) -> str:
        return "module" if self.position.link == Link.FORWARD else "tensor"

    @property
    def caption(self) -> str:
        beyond, whole = sum(each.is_beyond for each in self.every), counted(len(self.every), self.noun)
        said = f"{beyond} of {whole} over the limit" if beyond else f"{whole}, all within the limit"
        return f"{TITLES[self.position.link]} at step {self.position.step}: {said if self.differ else 'identical'}"

    @property
    def differ(self) -> bool:
        return any(each.figure for each in self.every)

    def binned(self, most: int) -> list[Layer]:
        """Neighbours share a bar. It shows the worst of them, so that a single wrong tensor stays in sight."""
        size, count = len(self.every), min(most, len(self.every))
        bins = (self.every[at * size // count : (at + 1) * size // count] for at in range(count))
        return [max(own, key=lambda each: each.ratio) for own in bins]

    def bars(self, most: int) -> str:
        return "".join(next(bar for top, bar in BARS.items() if each.ratio <= top) for each in self.binned(most))

    @property
    def table(self) -> tuple[list[str], list[list[str]]]:
        """The same tensor of all layers is one row. Modules keep their order, and tensors go worst first."""
        groups: dict[str, list[Layer]] = defaultdict(list)
        for each in self.every:
            groups[LAYER_NUMBER.sub("*", each.name)].append(each)
        worst = {name: max(own, key=lambda each: each.ratio) for name, own in groups.items()}
        ranked = sorted(groups, key=lambda name: -worst[name].ratio)
        beyond = [name for name in (groups if self.noun == "module" else ranked) if worst[name].is_beyond]
        rows = [_row(name, groups[name], worst[name]) for name in beyond[:GROUPS_SHOWN] or ranked[:1]]
        if rest := [each for name in beyond[GROUPS_SHOWN:] for each in groups[name]]:
            rows.append(_row("the others", rest, max(rest, key=lambda each: each.ratio)))
        header = [self.noun, "over the limit", "worst", "off by", "noise", "limit"]
        if all(row[1].endswith(" of 1") for row in rows):
            header, *rows = ([row[0], *row[3:]] for row in (header, *rows))
        return header, rows


def _row(name: str, own: Sequence[Layer], worst: Layer) -> list[str]:
    numbers = ", ".join(LAYER_NUMBER.findall(worst.name))
    return [
        name if len(own) > 1 else worst.name,
        f"{sum(each.is_beyond for each in own)} of {len(own)}",
        f"* = {numbers}" if len(own) > 1 and "*" in name else "-",
        percent(worst.figure),
        percent(worst.noise) if worst.noise else "-",
        percent(worst.limit),
    ]


def pictures(found: Comparison) -> list[Layers]:
    """That of the first difference comes first. Several engines' tensors stand in one picture."""
    by_position: dict[Position, list[Layer]] = defaultdict(list)
    for each in found.profiles:
        names = (name or "the model" for name in each.names)
        by_position[each.position] += map(Layer, names, each.figures, each.noise, each.limits)
    first = first_difference(found)
    broken = first.position.link if first else None
    usual = {Link.OPTIMIZER_GRAD if broken == Link.OPTIMIZER_GRAD else Link.AUTOGRAD_GRAD, Link.UPDATE}
    shown = [Layers(at, own) for at, own in by_position.items() if own and at.link in {broken, *usual}]
    return sorted(shown, key=lambda each: (each.position.link != broken, each.position))
