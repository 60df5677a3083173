"""matrix.md, which is also the step summary of a CI job."""

from collections.abc import Iterable, Iterator, Sequence

from zeromatrix.base.text import counted, markdown
from zeromatrix.model.records import Result
from zeromatrix.pages import summary
from zeromatrix.pages.grid import grid_of
from zeromatrix.protocol import stages
from zeromatrix.store.merge import Merged
from zeromatrix.verdict.verdict import Verdict

CUT = "\n\nThe rest is cut to fit GitHub's size limit; the results folder has all of it.\n"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    yield f"| {' | '.join(header)} |"
    yield f"|{'---|' * len(header)}"
    yield from (f"| {' | '.join(map(markdown, map(str, row)))} |" for row in rows)
    yield ""


def render(merged: Merged) -> str:
    grid, results = grid_of(merged), summary.shown_results(merged)
    lines = [f"## {markdown(grid.title)}", ""]
    cells = [
        [
            line.stack,
            line.workload,
            *(grid.text(line.cells[name]) if name in line.cells else "" for name in grid.columns),
        ]
        for line in grid.lines
    ]
    lines += table(["stack", "workload", *grid.columns], cells) if cells else ["Nothing has run yet.", ""]
    if cells and grid.stacks_not_run:
        lines += [f"Not run: {counted(grid.stacks_not_run, 'more stack')}.", ""]
    if problems := [*_problems(results), *(("results", "unreadable", folder) for folder in merged.unreadable)]:
        lines += ["### Failures and warnings", "", *table(["where", "status", "cause"], problems)]
    lines += _not_checked(results)
    breaks = summary.ranked_breaks(results)
    for stage in sorted({key.stage for key, _ in breaks}, key=stages.position):
        rows = [
            (
                key.stack_id,
                key.workload,
                graph_break.reason,
                graph_break.count,
                graph_break.kind,
                graph_break.owner,
                f"{graph_break.file}:{graph_break.line}",
            )
            for key, graph_break in breaks
            if key.stage == stage
        ]
        lines += [
            f"### {stages.label(stage)} graph breaks",
            "",
            *table(["stack", "workload", "reason", "count", "kind", "owner", "line"], rows),
        ]
    return "\n".join(lines)


def _not_checked(results: Sequence[Result]) -> list[str]:
    lines = [f"- {markdown(line)}" for line in summary.not_checked_lines(results)]
    return [*lines, ""] if lines else []


def _problems(results: Iterable[Result]) -> Iterator[tuple[object, str, object]]:
    for result in results:
        row, items = result.row, result.items
        if row.error:
            yield row.key, row.status, row.error
        for check in result.checks:
            if check.status in ("failed", "error", "warning") and check.detail != row.error:
                yield f"{row.key} {check.name}", check.status, check.detail
        yield from ((row.key, "warning", warning) for warning in summary.warnings(row))
        yield from ((item.cause or item.name, item.status, item.error) for item in summary.faults(items))


def render_verdict(verdict: Verdict) -> str:
    rows = [(finding.level, finding.key or "", finding.text) for finding in verdict.findings]
    return "\n".join(
        [
            f"## Verdict: {verdict.outcome}",
            "",
            *(table(["finding", "where", "what"], rows) if rows else []),
            *_not_checked(verdict.results),
        ]
    )


def within(text: str, size: int) -> str:
    """Whole lines of `text`, in at most `size` bytes."""
    data = text.encode()
    if len(data) <= size:
        return text
    return data[: size - len(CUT)].rpartition(b"\n")[0].decode() + CUT if size > len(CUT) else ""
