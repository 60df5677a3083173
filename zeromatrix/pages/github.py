"""The step summary and the annotations of a GitHub Actions job."""

import os
from collections.abc import Callable
from pathlib import Path

from zeromatrix.base.text import displayed_line
from zeromatrix.model.records import Break
from zeromatrix.pages import markdown, summary
from zeromatrix.pages.terminal import Terminal, on_github
from zeromatrix.store.merge import Merged
from zeromatrix.verdict.verdict import Verdict

SUMMARY_LIMIT = 1 << 20


def add_summary(render: Callable[[], str]) -> None:
    if name := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(name, "ab") as file:
            file.write(markdown.within(f"{render()}\n", SUMMARY_LIMIT - file.tell()).encode())


def _escaped(text: str, special: str = "%") -> str:
    return "".join(
        f"%{ord(character):02X}" if character in special else character for character in displayed_line(text)
    )


def _annotate(terminal: Terminal, level: str, title: str, message: str, root: Path, place: Break | None = None) -> None:
    properties = {"title": title}
    if place:
        workspace = Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve()
        properties = {"file": os.path.relpath(root / place.file, workspace), "line": str(place.line), **properties}
    listed = ",".join(f"{name}={_escaped(value, '%:,')}" for name, value in properties.items())
    terminal.raw(f"::{level} {listed}::{_escaped(message)}")


def show_matrix(terminal: Terminal, merged: Merged, root: Path) -> None:
    add_summary(lambda: markdown.render(merged))
    if not on_github():
        return
    results = summary.shown_results(merged)
    for row in (result.row for result in results if result.row.status in ("failed", "error")):
        _annotate(terminal, "error", f"{row.key} {row.status}", row.error, root)
    by_line = {
        (graph_break.file, graph_break.line): graph_break
        for _, graph_break in summary.ranked_breaks(results)
        if graph_break.owner == "user"
    }
    for graph_break in by_line.values():
        _annotate(terminal, "warning", "Graph break", graph_break.reason, root, graph_break)


def show_verdict(terminal: Terminal, verdict: Verdict, root: Path, text: str = "") -> None:
    """`text` is Markdown that takes the place of the table of findings."""
    add_summary(lambda: text or markdown.render_verdict(verdict))
    if on_github():
        for graph_break in {
            graph_break for finding in verdict.findings if finding.level == "no-go" for graph_break in finding.breaks
        }:
            _annotate(terminal, "error", "New graph break", graph_break.reason, root, graph_break)
