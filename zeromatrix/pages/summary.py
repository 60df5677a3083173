"""The words and the layout that the terminal, the Markdown and the page share."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from zeromatrix.base.text import counted, some
from zeromatrix.kinds import kind_of
from zeromatrix.kinds.features import causes_of
from zeromatrix.model.records import PARITY, Break, Check, Item, Key, Result, Row, StackId
from zeromatrix.pages import names
from zeromatrix.protocol.jobs import NO_BACKEND
from zeromatrix.protocol.measurements import SETTLED_STEPS
from zeromatrix.store.merge import Merged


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
    # The workloads that some row compiles.
    compiling: frozenset[str]

    @property
    def title(self) -> str:
        if not self.lines:
            return "zeromatrix"
        workloads = [name for name in dict.fromkeys(line.workload for line in self.lines) if name]
        stacks = list(dict.fromkeys(line.stack for line in self.lines))
        where = stacks[0] if len(stacks) == 1 else counted(len(stacks), "stack")
        columns = some(self.columns, 4) + ", with torch.compile" * bool(self.compiling)
        return f"{some(workloads)} on {where}: {columns}" if workloads else f"{columns} on {where}"

    def detail(self, result: Result) -> str:
        """That a row is not compiled is worth saying only beside rows that are."""
        row = result.row
        is_odd = row.backend == NO_BACKEND and row.status == "passed" and row.workload in self.compiling
        return ", ".join(filter(None, ["not compiled" * is_odd, detail(result)]))

    def text(self, result: Result) -> str:
        return cell_text(result, self.detail(result))


def shown_results(merged: Merged) -> list[Result]:
    return [
        result
        for result in merged.results.values()
        if result.row.trial in ("", "with") and result.row.status != "skipped"
    ]


def grid(merged: Merged) -> Grid:
    """Leaves out the stacks and suites that have never run."""
    ran = shown_results(merged)
    ran_stacks, suites = {result.row.key.stack_id for result in ran}, {result.row.key.column for result in ran}
    by_stack: dict[StackId, list[Result]] = defaultdict(list)
    for key, result in merged.results.items():
        if key.stack_id in ran_stacks and (not key.is_suite or key.column in suites):
            by_stack[key.stack_id].append(result)
    lines = []
    for stack, results in by_stack.items():
        trained = [cell.workload for result in results if not (cell := result.row.key.cell).is_suite]
        workloads = list(dict.fromkeys(trained)) or [""]
        for workload in workloads:
            cells = {
                result.row.key.column: result
                for result in results
                if (workloads[0] if (cell := result.row.key.cell).is_suite else cell.workload) == workload
            }
            lines.append(Line(str(stack), workload, cells))
    keys = sorted(
        (result.row.key for results in by_stack.values() for result in results),
        key=lambda key: (key.is_suite, key.cell.slot),
    )
    idle = {key.stack_id for key, result in merged.results.items() if not result.row.trial} - ran_stacks
    compiling = frozenset(result.row.workload for result in ran if result.row.breaks is not None)
    return Grid(list(dict.fromkeys(key.column for key in keys)), lines, len(idle), compiling)


def status_word(row: Row) -> str:
    return "not run" if row.status == "skipped" else row.status


def where_it_stopped(result: Result) -> str:
    """A check goes by its own name: several share a phase, and one has a phase's name."""
    row = result.row
    if check := next(
        (each.name for each in result.checks if (each.status, each.detail) == (row.status, row.error)), ""
    ):
        return f"in the {check} check"
    return "with its training not checked" if (row.status, row.phase) == ("error", "numerics") else f"in {row.phase}"


def detail(result: Result) -> str:
    row = result.row
    if row.absence:
        return row.absence.value
    said = where_it_stopped(result) if row.phase else kind_of(row).summary(result)
    return ", ".join(filter(None, [said, f"on {row.nodes} nodes" if (row.nodes or 1) > 1 else ""]))


def cell_text(result: Result, more: str = "") -> str:
    more = more or detail(result)
    return status_word(result.row) + (f"{' ' if result.row.phase else ', '}{more}" if more else "")


def is_doubtful(row: Row) -> bool:
    """Whether it passed, but compiled nothing or never settled."""
    return row.status == "passed" and (row.settled is False or row.compiled is False)


def warnings(row: Row) -> list[str]:
    found = []
    if row.compiled is False:
        found.append(f"nothing was compiled: {row.compile_error or 'Dynamo made no graph of the model'}")
    elif row.compile_error:
        found.append(f"part of the model was not compiled: {row.compile_error}")
    if row.settled is False:
        found.append(f"never settles: Dynamo was still tracing in the last {SETTLED_STEPS} steps")
    if row.status == "passed" and "numerics" in row.not_checked.split():
        found.append("the numerics were not checked")
    return [*found, *filter(None, [row.note])]


def warning_lines(results: Sequence[Result]) -> list[str]:
    """One line for the rows that have the same warning."""
    rows: dict[str, list[Key]] = defaultdict(list)
    for result in results:
        for text in warnings(result.row):
            rows[text].append(result.row.key)
    return [f"warning: {some_rows(keys)}: {text}" for text, keys in rows.items()]


def faults(items: Sequence[Item]) -> list[Item]:
    """The items that failed or had an error; of the cases with one cause, only the smallest."""
    bad = [item for item in items if item.status in ("failed", "error")]
    return [*(cases[0] for cases in causes_of(bad).values()), *(item for item in bad if not item.cause)]


def not_checked(result: Result) -> list[Check]:
    """The skipped checks and axes of a row that could be taken for a pass."""
    return skipped(result) if result.row.status in ("passed", "xfailed") else []


def skipped(result: Result) -> list[Check]:
    axes = result.items if result.row.key.suite == PARITY else ()
    as_checks = [
        Check(workload=each.workload, name=each.name, status="skipped", detail=each.error)
        for each in axes
        if each.status == "skipped"
    ]
    return [*as_checks, *(check for check in result.checks if check.status == "skipped")]


def not_checked_lines(results: Sequence[Result]) -> list[str]:
    return [f"not checked: {item}" for item in not_checked_items(results)]


def not_checked_items(results: Sequence[Result]) -> list[str]:
    """One item for the rows that lack the same checks for the same reason."""
    rows: dict[tuple[str, str], list[Key]] = defaultdict(list)
    for result in results:
        by_reason = defaultdict(list)
        for check in not_checked(result):
            by_reason[check.detail].append(check.name)
        for reason, listed in by_reason.items():
            rows[names.questions(listed), reason].append(result.row.key)
    return [f"{what} in {some_rows(keys)}: {reason}" for (what, reason), keys in rows.items()]


def some_rows(keys: Sequence[Key]) -> str:
    return " and ".join(map(str, keys)) if len(keys) <= 2 else f"{keys[0]} and {counted(len(keys) - 1, 'more row')}"


def ranked_breaks(results: Iterable[Result]) -> list[tuple[Key, Break]]:
    """The user's own lines first, then by count."""
    found = [(result.row.key, each) for result in results for each in result.breaks if each.kind != "recompile"]
    return sorted(found, key=lambda entry: (entry[1].owner != "user", -entry[1].count))


def breaking_lines(results: Iterable[Result]) -> list[tuple[Break, list[Key]]]:
    """Each source line once, as its most frequent break, with the rows that have it."""
    lines: dict[tuple[str, str, int], tuple[Break, dict[Key, None]]] = {}
    for key, found in ranked_breaks(results):
        lines.setdefault((found.owner, found.file, found.line), (found, {}))[1][key] = None
    return [(found, list(keys)) for found, keys in lines.values()]


def versions(line: Line, merged: Merged) -> str:
    """Those of the stack and of the workload's own libraries. They differ only where a range was resolved anew."""
    found = {
        label: dict.fromkeys(filter(None, (getattr(result.row, column) for result in line.cells.values())))
        for column, label in (("torch", "torch"), ("deepspeed", "DeepSpeed"), ("ipex", "IPEX"))
    }
    for result in line.cells.values():
        environment = merged.environment(result.row)
        installed = environment.get("packages") or {}
        for name in (*names.FRAMEWORKS, *environment.get("libraries", "").split()):
            if name in installed and name not in names.STACK:
                found.setdefault(name, {})[installed[name]] = None
    return ", ".join(f"{label} {' or '.join(own)}" for label, own in found.items() if own)


def _row_options(merged: Merged, row: Row, default_workloads: Sequence[str]) -> list[str]:
    cell = row.key.cell
    options = ["--workload", cell.workload] if list(default_workloads) != [cell.workload] and not cell.is_suite else []
    return options + [word for swap in merged.environment(row).get("with", []) for word in ("--with", swap)]


def rerun_command(merged: Merged, row: Row, prefix: str, default_workloads: Sequence[str]) -> str:
    """`prefix` is `nox`, or `zeromatrix` with its options."""
    session, options = row.base_key.session, _row_options(merged, row, default_workloads)
    if prefix.startswith("nox"):
        return f"{prefix} {shlex.join(['-s', session, *(['--', *options] if options else [])])}"
    return f"{prefix} {shlex.join(['run', session, *options])}"


def shell_command(merged: Merged, row: Row, prefix: str, default_workloads: Sequence[str]) -> str:
    return f"{prefix} {shlex.join(['shell', row.base_key.session, *_row_options(merged, row, default_workloads)])}"
