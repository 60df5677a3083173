"""The matrix as lines and columns, which the terminal, the Markdown and the page share."""

from collections import defaultdict
from dataclasses import dataclass

from zeromatrix.base.text import counted, some
from zeromatrix.model.records import Result, StackId
from zeromatrix.pages import names
from zeromatrix.pages.summary import cell_text, detail, shown_results
from zeromatrix.protocol.jobs import NO_BACKEND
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
        columns = some(self.columns, 4) + (", with torch.compile" if self.compiling else "")
        return f"{some(workloads)} on {where}: {columns}" if workloads else f"{columns} on {where}"

    def detail(self, result: Result) -> str:
        """That a row is not compiled is worth saying only beside rows that are."""
        row = result.row
        is_odd = row.backend == NO_BACKEND and row.status == "passed" and row.workload in self.compiling
        return ", ".join(filter(None, ["not compiled" if is_odd else "", detail(result)]))

    def text(self, result: Result) -> str:
        return cell_text(result, self.detail(result))


def grid_of(merged: Merged) -> Grid:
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
