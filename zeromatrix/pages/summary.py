"""The words and the layout that the terminal, the Markdown and the page share."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from zeromatrix.base.text import counted
from zeromatrix.cells.known_failures import tally
from zeromatrix.model.records import Break, Key, Result, Row
from zeromatrix.store.merge import MISSING, OUT_OF_DATE, Merged


@dataclass(frozen=True)
class Line:
    """One stack and workload across the stages. A stack's suites stand on its first line."""

    stack: str
    workload: str
    cells: dict[str, Result]


@dataclass(frozen=True)
class Grid:
    columns: list[str]
    lines: list[Line]
    stacks_not_run: int


def shown_results(merged: Merged) -> list[Result]:
    return [
        result for result in merged.results.values() if result.row.trial != "bisect" and result.row.status != "skipped"
    ]


def grid(merged: Merged) -> Grid:
    """Leaves out the stacks and suites that have never run."""
    ran = shown_results(merged)
    ran_stacks, suites = {result.row.key[:2] for result in ran}, {result.row.key.column for result in ran}
    by_stack: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for key, result in merged.results.items():
        if key[:2] in ran_stacks and (key.stage is not None or key.column in suites):
            by_stack[key[:2]].append(result)
    lines = []
    for (accelerator, stack), results in by_stack.items():
        workloads = list(dict.fromkeys(result.row.workload for result in results if result.row.stage is not None)) or [
            ""
        ]
        for workload in workloads:
            cells = {
                result.row.key.column: result
                for result in results
                if (workloads[0] if result.row.stage is None else result.row.workload) == workload
            }
            lines.append(Line(f"{accelerator}/{stack}", workload, cells))
    keys = sorted(
        (result.row.key for results in by_stack.values() for result in results), key=lambda key: key.order[2:]
    )
    idle = {key[:2] for key, result in merged.results.items() if not result.row.trial} - ran_stacks
    return Grid(list(dict.fromkeys(key.column for key in keys)), lines, len(idle))


def status_word(row: Row) -> str:
    return "not run" if row.status == "skipped" else row.status


def detail(result: Result) -> str:
    row = result.row
    if row.error in (OUT_OF_DATE, MISSING):
        return row.error.partition(":")[0]
    if row.phase:
        return f"in {row.phase}"
    if row.stage is None:
        return tally(result.items)
    if row.breaks is None:
        return ""
    return counted(row.breaks, "break") + ("" if row.settled else ", never settles")


def cell_text(result: Result) -> str:
    more = detail(result)
    return status_word(result.row) + (f"{' ' if result.row.phase else ', '}{more}" if more else "")


def warnings(row: Row) -> list[str]:
    unsettled = ["never settles: Dynamo was still tracing in the last 3 steps"] if row.settled is False else []
    unchecked = row.status == "passed" and row.stage is not None and row.weight_error is None
    return [*unsettled, *(["the numerics were not checked"] if unchecked else []), *filter(None, [row.note])]


def ranked_breaks(results: Iterable[Result]) -> list[tuple[Key, Break]]:
    """The user's own lines first, then by count."""
    found = [(result.row.key, each) for result in results for each in result.breaks if each.kind != "recompile"]
    return sorted(found, key=lambda entry: (entry[1].owner != "user", -entry[1].count))


def rerun_command(merged: Merged, row: Row, prefix: str, default_workloads: Sequence[str]) -> str:
    """`prefix` is `nox`, or `zeromatrix` with its options."""
    session = row.key._replace(stack=row.stack.partition("+")[0]).session
    options = (
        ["--workload", row.workload] if list(default_workloads) != [row.workload] and row.stage is not None else []
    )
    options += [word for swap in merged.environment(row).get("with", []) for word in ("--with", swap)]
    if prefix.startswith("nox"):
        return f"{prefix} {shlex.join(['-s', session, *(['--', *options] if options else [])])}"
    return f"{prefix} {shlex.join(['run', session, *options])}"
