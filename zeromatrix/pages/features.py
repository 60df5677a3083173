"""The features suite on the page, and its scripts as files."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from zeromatrix.kinds.features import causes_of
from zeromatrix.model.features import axes
from zeromatrix.model.records import Item, Key, Result
from zeromatrix.protocol.features import features_in

FOLDER = "causes"


@dataclass(frozen=True)
class Cell:
    status: str
    text: str
    script: str = ""


@dataclass(frozen=True)
class Tables:
    stacks: list[str]
    # A line for each cause, and for each feature, with a cell for each stack.
    causes: dict[str, list[Cell | None]]
    features: dict[str, list[Cell | None]]


def script_path(key: Key, cause: str) -> str:
    name = re.sub(r"[^\w.]+", "-", cause.replace(" ", "__"))
    return f"{FOLDER}/{key.accelerator}-{key.stack}/{name}.py"


def scripts(results: Sequence[Result]) -> dict[str, str]:
    return {
        script_path(each.row.key, item.cause): item.script for each in results for item in each.items if item.script
    }


def tables(results: Sequence[Result]) -> Tables | None:
    suites = [result for result in results if result.row.key.column == "features" and result.items]
    if not suites:
        return None
    causes = [causes_of(result.items) for result in suites]
    features = [_by_feature(result.items) for result in suites]
    return Tables(
        [str(result.row.key.stack_id) for result in suites],
        {
            cause: [
                Cell(own[cause][0].status, own[cause][0].error, script_path(result.row.key, cause))
                if cause in own
                else None
                for result, own in zip(suites, causes, strict=True)
            ]
            for cause in sorted({cause for own in causes for cause in own})
        },
        {
            name: [own.get(name) for own in features]
            for name in _feature_names()
            if any(name in own for own in features)
        },
    )


def _feature_names() -> list[str]:
    return [f"{axis}={value}" for axis, values in axes().items() for value in values[axis != "stage" :]]


def _by_feature(items: Sequence[Item]) -> dict[str, Cell]:
    """A case that fails counts against a feature only if that is part of its cause."""
    tallies: dict[str, Counter[str]] = {}
    for item in items:
        for axis, value in features_in(item.name).items():
            if not item.cause or features_in(item.cause).get(axis) == value:
                tallies.setdefault(f"{axis}={value}", Counter())[item.status] += 1
    cells = {}
    for name, tally in tallies.items():
        shown = [status for status in ("failed", "error", "xfailed", "passed") if tally[status]] or ["unsupported"]
        cells[name] = Cell(shown[0], ", ".join(f"{tally[status]} {status}" for status in shown))
    return cells
