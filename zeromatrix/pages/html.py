"""index.html: one file with no script and nothing to load."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zeromatrix.model.records import Break, Result
from zeromatrix.pages import badges, chart, features, overview, summary, templates
from zeromatrix.pages.answers import findings, report
from zeromatrix.pages.grid import grid_of, versions
from zeromatrix.pages.likeness import against_the_cpu
from zeromatrix.store.merge import Merged
from zeromatrix.verdict.verdict import Verdict

# The page holds the end of each log, and links to the whole.
LOG_BYTES, ALL_LOGS_BYTES = 64 << 10, 4 << 20
# A row's details take 10 kB. Past this many, a row that plainly passed links to its log instead.
MOST_DETAILS = 1000
SYMBOLS = {"passed": "✓", "failed": "✗", "xfailed": "≈", "warning": "△", "error": "!", "skipped": "–"}
OWNERS = ("user", "deepspeed", "torch", "ipex", "other")


@dataclass(frozen=True)
class Detail:
    result: Result
    breaks_by_owner: dict[str, list[Break]]
    recompiles: list[Break]
    environment: dict[str, Any]
    log: str
    chart: chart.Chart | None


def _log_end(path: Path | None, size: int) -> str:
    if path is None or not path.is_file():
        return ""
    with path.open("rb") as file:
        cut = file.seek(max(0, path.stat().st_size - size))
        return ("[...]\n" if cut else "") + file.read().decode(errors="replace")


def render(merged: Merged, verdict: Verdict | str | None = None) -> str:
    """`verdict` is that against the baseline, or else why the baseline can't be read."""
    results = summary.shown_results(merged)
    detailed = [
        result for at, result in enumerate(results) if at < MOST_DETAILS or overview.outcome(result.row) != "passed"
    ]
    log_size = min(LOG_BYTES, ALL_LOGS_BYTES // max(1, len(detailed)))
    details = []
    for result in detailed:
        ranked = [graph_break for _, graph_break in summary.ranked_breaks([result])]
        history = merged.history.get(result.row.key)
        details.append(
            Detail(
                result,
                {
                    owner: owners_breaks
                    for owner in OWNERS
                    if (owners_breaks := [finding for finding in ranked if finding.owner == owner])
                },
                [graph_break for graph_break in result.breaks if graph_break.kind == "recompile"],
                merged.environment(result.row),
                _log_end(merged.log(result.row), log_size),
                chart.chart(history) if history else None,
            )
        )
    grid = grid_of(merged)
    return (
        templates.environment()
        .get_template("index.html")
        .render(
            grid=grid,
            overview=overview.Overview(results, grid),
            outcomes=overview.OUTCOMES,
            faults_shown=overview.FAULTS_SHOWN,
            details=details,
            likeness=against_the_cpu(merged, detailed),
            detailed={result.row.key for result in detailed},
            verdict=verdict,
            said=findings.said,
            verdict_symbols=report.SYMBOLS,
            merged=merged,
            features=features.tables(results),
            not_checked=summary.not_checked_lines(results),
            unreadable=merged.unreadable,
            newest=max((result.row.started for result in results), default=""),
            summary=summary,
            versions=versions,
            geometry=chart,
            script_path=features.script_path,
            slug=badges.slug,
            symbols=SYMBOLS,
        )
    )
