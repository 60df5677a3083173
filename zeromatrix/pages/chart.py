"""The geometry of a cell's history chart."""

from collections.abc import Sequence
from dataclasses import dataclass

from zeromatrix.kinds import kind_of
from zeromatrix.model.records import Row
from zeromatrix.protocol.jobs import NO_BACKEND

RUNS_SHOWN = 30
WIDTH, LEFT, RIGHT, TOP, BOTTOM, UNMEASURED = 480, 44, 20, 34, 110, 128
VERSIONS = ("torch", "deepspeed", "ipex")


@dataclass(frozen=True)
class Point:
    row: Row
    value: float | None
    x: float
    y: float
    change: str


@dataclass(frozen=True)
class Chart:
    title: str
    highest: float
    points: list[Point]

    @property
    def segments(self) -> list[tuple[Point, Point]]:
        pairs = zip(self.points, self.points[1:], strict=False)
        return [(left, right) for left, right in pairs if left.value is not None and right.value is not None]


def chart(history: Sequence[Row]) -> Chart:
    """A run without a figure, or that compiled nothing, stands below the axis, never at 0."""
    rows = history[-RUNS_SHOWN:]
    title = kind_of(rows[0]).charted
    if title == "breaks" and all(row.backend == NO_BACKEND for row in rows):
        title = "seconds"
    values: list[float | None] = [None if row.compiled is False else getattr(row, title) for row in rows]
    highest = max([value for value in values if value is not None] + [1])
    versions: dict[str, str] = {}
    points = []
    for at, (row, value) in enumerate(zip(rows, values, strict=True)):
        ran = {name: version for name in VERSIONS if (version := getattr(row, name))}
        changed = [
            f"{name} {versions[name]} → {version}"
            for name, version in ran.items()
            if versions.get(name, version) != version
        ]
        versions |= ran
        x = LEFT + (WIDTH - LEFT - RIGHT) * (at + 0.5) / len(rows)
        y = UNMEASURED if value is None else BOTTOM - (BOTTOM - TOP) * value / highest
        points.append(Point(row, value, round(x, 1), round(y, 1), ", ".join(changed)))
    return Chart(title, highest, points)
