"""matrix.md, which is also the step summary of a CI job."""

import json
from collections.abc import Iterable, Iterator, Sequence

from zeromatrix.base.text import counted, markdown
from zeromatrix.model.csv_text import csv_field
from zeromatrix.model.records import Result
from zeromatrix.pages import answer as words
from zeromatrix.pages import summary
from zeromatrix.store.merge import Merged
from zeromatrix.verdict.answer import Answer
from zeromatrix.verdict.rules import Verdict

CUT = "\n\nThe rest is cut to fit GitHub's size limit; the results folder has all of it.\n"


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    yield f"| {' | '.join(header)} |"
    yield f"|{'---|' * len(header)}"
    yield from (f"| {' | '.join(map(markdown, map(str, row)))} |" for row in rows)
    yield ""


def render(merged: Merged) -> str:
    grid, results = summary.grid(merged), summary.shown_results(merged)
    lines = ["## ZeRO + torch.compile", ""]
    cells = [
        [
            line.stack,
            line.workload,
            *(summary.cell_text(line.cells[name]) if name in line.cells else "" for name in grid.columns),
        ]
        for line in grid.lines
    ]
    lines += _table(["stack", "workload", *grid.columns], cells) if cells else ["Nothing has run yet.", ""]
    if cells and grid.stacks_not_run:
        lines += [f"Not run: {counted(grid.stacks_not_run, 'more stack')}.", ""]
    if problems := [*_problems(results), *(("results", "unreadable", folder) for folder in merged.unreadable)]:
        lines += ["### Failures and warnings", "", *_table(["where", "status", "cause"], problems)]
    lines += _not_checked(results)
    breaks = summary.ranked_breaks(results)
    for stage in sorted({key.stage or 0 for key, _ in breaks}):
        rows = [
            (
                key.stack_id,
                key.workload,
                found.reason,
                found.count,
                found.kind,
                found.owner,
                f"{found.file}:{found.line}",
            )
            for key, found in breaks
            if key.stage == stage
        ]
        lines += [
            f"### ZeRO-{stage} graph breaks",
            "",
            *_table(["stack", "workload", "reason", "count", "kind", "owner", "line"], rows),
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
            if check.status in ("failed", "error") and check.detail != row.error:
                yield f"{row.key} {check.name}", check.status, check.detail
        yield from ((row.key, "warning", warning) for warning in summary.warnings(row))
        yield from ((item.cause or item.name, item.status, item.error) for item in summary.faults(items))


def render_verdict(verdict: Verdict) -> str:
    rows = [(finding.level, finding.key or "", finding.text) for finding in verdict.findings]
    return "\n".join(
        [
            f"## Verdict: {verdict.outcome}",
            "",
            *(_table(["finding", "where", "what"], rows) if rows else []),
            *_not_checked(verdict.results),
        ]
    )


def render_answer(answer: Answer) -> str:
    """upgrade.md. GitHub and GitLab draw its charts."""
    verdict = answer.verdict
    lines = [f"## Verdict: {verdict.outcome} from {markdown(answer.old)} to {markdown(answer.new)}", ""]
    lines += [_paragraph(words.reason(verdict)), ""]
    for section in words.sections(verdict):
        lines += [f"### {section.part.capitalize()}: {section.outcome}", ""]
        lines += [f"- **{level}:** {_paragraph(text)}" for level, text in section.findings]
        lines += [*(f"- {_paragraph(text)}" for text in section.figures), ""]
    if unchecked := [line.removeprefix("not checked: ") for line in words.not_checked(verdict)]:
        lines += ["### Not checked", "", *(f"- {_paragraph(line)}" for line in unchecked), ""]
    if curves := list(words.curves(verdict)):
        lines += ["### Trajectories", "", "<details><summary>OLD is grey, and NEW is blue.</summary>", ""]
        lines += [*(line for curve in curves for line in _chart(curve)), "</details>", ""]
    if culprits := words.culprit_lines(answer):
        lines += ["### Culprit", "", *(f"- {_paragraph(line)}" for line in culprits), ""]
    if answer.packages:
        rows = ([cell or "-" for cell in change] for change in answer.packages)
        lines += ["### Packages", "", *_table(["package", "OLD", "NEW"], rows)]
    return "\n".join(lines)


def _paragraph(text: str) -> str:
    return markdown(text, whole=True)


def _chart(curve: words.Curve) -> list[str]:
    """A Mermaid chart. Nothing can be escaped there, so it holds only numbers and our own words."""
    sides = [(colour, dict(values)) for colour, values in (("#8c959f", curve.old), ("#0969da", curve.new)) if values]
    steps = sorted(set.intersection(*(set(values) for _, values in sides)))
    if not steps:
        return []
    theme = {"xyChart": {"plotColorPalette": ",".join(colour for colour, _ in sides)}}
    return [
        f"{markdown(curve.row)}: {words.SERIES_TITLES[curve.name]}",
        "",
        "```mermaid",
        f"%%{{init: {json.dumps({'xyChart': {'height': 220}, 'themeVariables': theme})}}}%%",
        "xychart-beta",
        f"  x-axis step [{', '.join(map(str, steps))}]",
        *(f"  line [{', '.join(csv_field(values[step]) for step in steps)}]" for _, values in sides),
        "```",
        "",
    ]


def within(text: str, size: int) -> str:
    """Whole lines of `text`, in at most `size` bytes."""
    data = text.encode()
    if len(data) <= size:
        return text
    return data[: size - len(CUT)].rpartition(b"\n")[0].decode() + CUT if size > len(CUT) else ""
