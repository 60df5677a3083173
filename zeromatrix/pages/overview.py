"""What the page opens with: the counts, what failed, and the filters that narrow a large matrix."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from zeromatrix.model.records import Result, Row
from zeromatrix.pages import summary
from zeromatrix.pages.grid import Grid, Line

FAULTS_SHOWN = 10
OUTCOMES = {
    "failed": "failed",
    "error": "could not tell",
    "xfailed": "failed as known",
    "warning": "passed with a warning",
    "passed": "passed",
}


@dataclass(frozen=True)
class Filter:
    """One group of radio buttons. A line of the matrix has the class `NAME-N` for the Nth choice."""

    name: str
    choices: list[str]

    def class_of(self, choice: str) -> str:
        return f"{self.name}-{self.choices.index(choice)}" if choice in self.choices else ""


def outcome(row: Row) -> str:
    return "warning" if summary.is_doubtful(row) else row.status


class Overview:
    def __init__(self, results: Sequence[Result], grid: Grid) -> None:
        rows = [result.row for result in results]
        counts = Counter(map(outcome, rows))
        self.counts = {name: counts[name] for name in OUTCOMES if counts[name]}
        self.faults = [row for status in ("failed", "error") for row in rows if row.status == status]
        facets = [
            Filter("outcome", [OUTCOMES[name] for name in self.counts]),
            Filter("accelerator", sorted({row.accelerator for row in rows})),
            Filter("workload", sorted({line.workload for line in grid.lines} - {""})),
            Filter("deepspeed", list(dict.fromkeys(row.deepspeed for row in rows if row.deepspeed))),
        ]
        self.filters = [each for each in facets if len(each.choices) > 1 and len(grid.lines) > 1]

    def classes(self, line: Line) -> str:
        rows = [result.row for result in line.cells.values()]
        values = {
            "outcome": [OUTCOMES.get(outcome(row), "") for row in rows],
            "accelerator": [row.accelerator for row in rows],
            "workload": [line.workload],
            "deepspeed": [row.deepspeed for row in rows],
        }
        found = (each.class_of(value) for each in self.filters for value in values[each.name])
        return " ".join(dict.fromkeys(filter(None, found)))
