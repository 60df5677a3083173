"""The matrix and the findings against a baseline, as the terminal shows them."""

import shlex
from collections.abc import Sequence

from zeromatrix.base.files import shown
from zeromatrix.base.text import counted
from zeromatrix.model.records import Result, Row
from zeromatrix.pages import summary
from zeromatrix.pages.grid import Grid, grid_of
from zeromatrix.pages.terminal import Terminal
from zeromatrix.store.merge import Merged
from zeromatrix.verdict.verdict import Verdict

TOP_BREAKS, ITEMS_SHOWN, REASON_WIDTH = 8, 20, 110
LINES_SHOWN = 1000


def show_matrix(terminal: Terminal, merged: Merged, command: str, default_workloads: Sequence[str]) -> None:
    grid, results = grid_of(merged), summary.shown_results(merged)
    for folder in merged.unreadable:
        terminal.say(f"warning: {folder}", "warning")
    if not results:
        terminal.say("Nothing has run yet.")
        return
    lines = grid.lines[:LINES_SHOWN]
    terminal.say()
    terminal.table(
        ["stack", "workload", *grid.columns],
        ([line.stack, line.workload, *(_cell(grid, line.cells.get(name)) for name in grid.columns)] for line in lines),
    )
    if more := len(grid.lines) - len(lines):
        terminal.say(f"matrix.md has {counted(more, 'more line')}.", "skipped")
    if grid.stacks_not_run:
        terminal.say(f"Not run: {counted(grid.stacks_not_run, 'more stack')}.", "skipped")
    _show_breaks(terminal, results)
    if notes := summary.warning_lines(results):
        terminal.say("\n" + "\n".join(notes), "warning")
    if unchecked := summary.not_checked_lines(results):
        terminal.say("\n" + "\n".join(unchecked), "skipped")
    for result in (result for result in results if result.row.status in ("failed", "error")):
        row = result.row
        terminal.say(
            f"\n{row.key}: {row.status}{f' {summary.where_it_stopped(result)}' if row.phase else ''}", row.status
        )
        causes = [f"{item.cause or item.name}: {item.error}" for item in summary.faults(result.items)]
        causes = [row.error, *causes] if row.phase or not causes else causes
        if checks := [
            f"{check.name}: {check.detail}" for check in result.checks if check.status in ("failed", "error")
        ]:
            causes = [*checks, *(f"{item.name}: {item.error}" for item in summary.faults(result.items))]
        for cause in causes[:ITEMS_SHOWN] + ([f"and {len(causes) - ITEMS_SHOWN} more"] if causes[ITEMS_SHOWN:] else []):
            terminal.say(f"  cause: {cause}")
        if log := merged.log(row):
            terminal.say(f"  log:   {shown(log)}")
        terminal.say(f"  rerun: {_rerun_command(merged, row, command, default_workloads)}")
        if not (command.startswith("nox") or row.absence or row.phase == "install"):
            terminal.say(f"  debug: {_shell_command(merged, row, command, default_workloads)}")
    terminal.say(f"\nResults: {shown(merged.files['matrix.csv'])}, {shown(merged.files['index.html'])}")


def _cell(grid: Grid, result: Result | None) -> tuple[str, str]:
    if result is None:
        return "", ""
    return grid.text(result), "warning" if summary.is_doubtful(result.row) else result.row.status


def _show_breaks(terminal: Terminal, results: Sequence[Result]) -> None:
    lines = summary.breaking_lines(results)
    if lines:
        terminal.say("\nTop graph breaks", "bold")
    for graph_break, keys in lines[:TOP_BREAKS]:
        skipped = ", frame skipped" if graph_break.kind == "skipped_frame" else ""
        reason = (
            graph_break.reason
            if len(graph_break.reason) <= REASON_WIDTH
            else f"{graph_break.reason[: REASON_WIDTH - 3]}..."
        )
        place = f"{graph_break.file}:{graph_break.line} ({graph_break.owner}{skipped})"
        terminal.say(f"{graph_break.count:4}x {place} in {summary.some_rows(keys)}")
        terminal.say(f"      {reason}", "dim")
    if more := len(lines[TOP_BREAKS:]):
        terminal.say(f"      and {counted(more, 'more line')}; breaks.csv has all, with their whole reasons", "dim")


def _row_options(merged: Merged, row: Row, default_workloads: Sequence[str]) -> list[str]:
    cell = row.key.cell
    options = ["--workload", cell.workload] if list(default_workloads) != [cell.workload] and not cell.is_suite else []
    return options + [word for swap in merged.environment(row).get("with", []) for word in ("--with", swap)]


def _rerun_command(merged: Merged, row: Row, prefix: str, default_workloads: Sequence[str]) -> str:
    """`prefix` is `nox`, or `zeromatrix` with its options."""
    session, options = row.base_key.session, _row_options(merged, row, default_workloads)
    if prefix.startswith("nox"):
        return f"{prefix} {shlex.join(['-s', session, *(['--', *options] if options else [])])}"
    return f"{prefix} {shlex.join(['run', session, *options])}"


def _shell_command(merged: Merged, row: Row, prefix: str, default_workloads: Sequence[str]) -> str:
    return f"{prefix} {shlex.join(['shell', row.base_key.session, *_row_options(merged, row, default_workloads)])}"


def show_findings(terminal: Terminal, verdict: Verdict) -> None:
    for finding in verdict.ranked:
        terminal.say(f"{finding.level}: {f'{finding.key}: ' if finding.key else ''}{finding.text}", finding.level)
    for line in summary.not_checked_lines(verdict.results):
        terminal.say(line, "skipped")
