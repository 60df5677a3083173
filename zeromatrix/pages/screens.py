"""The matrix and a verdict, as the terminal shows them."""

from collections.abc import Sequence

from zeromatrix.base.files import shown
from zeromatrix.base.text import counted
from zeromatrix.model.records import Result, Row
from zeromatrix.pages import summary
from zeromatrix.pages.terminal import Terminal
from zeromatrix.store.merge import Merged
from zeromatrix.verdict.facts import Facts
from zeromatrix.verdict.rules import Verdict

TOP_BREAKS, ITEMS_SHOWN, REASON_WIDTH = 8, 20, 110
FIGURES = {
    "status": "status",
    "breaks": "breaks",
    "dynamo_breaks": "dynamo_breaks",
    "graphs": "graphs",
    "weight_error": "weight error",
    "compile_seconds": "compile s",
    "step_seconds": "step s",
    "peak_memory_mb": "peak MB",
}


def show_matrix(terminal: Terminal, merged: Merged, command: str, default_workloads: Sequence[str]) -> None:
    grid, results = summary.grid(merged), summary.shown_results(merged)
    for folder in merged.unreadable:
        terminal.say(f"warning: {folder}", "warning")
    if not results:
        terminal.say("Nothing has run yet.")
        return
    terminal.say()
    terminal.table(
        ["stack", "workload", *grid.columns],
        ([line.stack, line.workload, *(_cell(line.cells.get(name)) for name in grid.columns)] for line in grid.lines),
    )
    if grid.stacks_not_run:
        terminal.say(f"Not run: {counted(grid.stacks_not_run, 'more stack')}.", "skipped")
    _show_breaks(terminal, results)
    if notes := [f"warning: {result.row.key}: {text}" for result in results for text in summary.warnings(result.row)]:
        terminal.say("\n" + "\n".join(notes), "warning")
    if unchecked := summary.not_checked_lines(results):
        terminal.say("\n" + "\n".join(unchecked), "skipped")
    for result in (result for result in results if result.row.status in ("failed", "error")):
        row = result.row
        terminal.say(f"\n{row.key}: {row.status}{f' in {row.phase}' if row.phase else ''}", row.status)
        causes = [f"{item.cause or item.name}: {item.error}" for item in summary.faults(result.items)]
        causes = [row.error, *causes] if row.phase or not causes else causes
        causes = [
            f"{check.name}: {check.detail}" for check in result.checks if check.status in ("failed", "error")
        ] or causes
        for cause in causes[:ITEMS_SHOWN] + ([f"and {len(causes) - ITEMS_SHOWN} more"] if causes[ITEMS_SHOWN:] else []):
            terminal.say(f"  cause: {cause}")
        if log := merged.log(row):
            terminal.say(f"  log:   {shown(log)}")
        terminal.say(f"  rerun: {summary.rerun_command(merged, row, command, default_workloads)}")
    terminal.say(f"\nResults: {shown(merged.folder / 'matrix.csv')}, {shown(merged.folder / 'index.html')}")


def _cell(result: Result | None) -> tuple[str, str]:
    if result is None:
        return "", ""
    return summary.cell_text(result), "warning" if summary.is_doubtful(result.row) else result.row.status


def _show_breaks(terminal: Terminal, results: Sequence[Result]) -> None:
    ranked = summary.ranked_breaks(results)
    if ranked:
        terminal.say("\nTop graph breaks", "bold")
    for key, found in ranked[:TOP_BREAKS]:
        skipped = ", frame skipped" if found.kind == "skipped_frame" else ""
        reason = found.reason if len(found.reason) <= REASON_WIDTH else f"{found.reason[: REASON_WIDTH - 3]}..."
        terminal.say(f"{found.count:4}x {found.file}:{found.line} ({found.owner}{skipped}) in {key}")
        terminal.say(f"      {reason}", "dim")


def _figure(row: Row | None, name: str) -> str:
    value = getattr(row, name, None)
    return "-" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)


def _change(old: Facts | None, new: Facts | None, name: str) -> str:
    was, now = (_figure(side.row if side else None, name) for side in (old, new))
    return now if was == now else f"{was} -> {now}"


def show_figures(terminal: Terminal, verdict: Verdict) -> None:
    if verdict.pairs:
        whole = len({pair.key.stack_id for pair in verdict.pairs if pair.new}) > 1
        names = [
            str(pair.key) if whole else f"{pair.key.column} {'' if pair.key.is_suite else pair.key.workload}"
            for pair in verdict.pairs
        ]
        rows = [
            [name, *(_change(pair.old, pair.new, figure) for figure in FIGURES)]
            for name, pair in zip(names, verdict.pairs, strict=True)
        ]
        terminal.table(["row", *FIGURES.values()], rows)
        terminal.say()


def show_findings(terminal: Terminal, verdict: Verdict) -> None:
    order = ("no-go", "could-not-tell", "gain", "change")
    for finding in sorted(verdict.findings, key=lambda finding: order.index(finding.level)):
        terminal.say(f"{finding.level}: {f'{finding.key}: ' if finding.key else ''}{finding.text}", finding.level)
    for line in summary.not_checked_lines(verdict.results):
        terminal.say(line, "skipped")
