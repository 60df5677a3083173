"""A report as Markdown, which is also the step summary of a CI job. GitHub and GitLab draw its charts."""

import json
import re
from collections.abc import Iterable, Iterator

import numpy as np

from zeromatrix.base.text import displayed, markdown
from zeromatrix.pages.answers import curves
from zeromatrix.pages.answers.layers import BARS_LEGEND
from zeromatrix.pages.answers.report import SYMBOLS, Evidence, Report
from zeromatrix.pages.markdown import table

BARS, STEPS_SHOWN, POINTS_CHARTED = 80, 8, 21
COLOURS = ("#8c959f", "#0969da")


def render(report: Report) -> str:
    lines = [f"## Verdict: {_text(report.headline.removeprefix('Verdict: '))}", ""]
    for brief in report.briefs:
        first, *others = map(_text, brief.texts)
        lines += [f"**{brief.label}:** {first}", "", *_code(brief.code), *_listed(others)]
    lines += [" · ".join(f"{SYMBOLS[outcome]} {_text(name)}: {outcome}" for name, outcome in report.outcomes), ""]
    for caption, picture in report.drawings:
        lines += [f"### {_text(caption)}", "", *_code(picture)]
    for at, evidence in enumerate(report.evidence):
        lines += [f"### {_text(evidence.title)}", ""]
        lines += table(
            [each.kind for each in evidence.chain], [[f"{each.symbol} {each.text}" for each in evidence.chain]]
        )
        lines += _pictures(evidence) if at == 0 else _folded("Layers and curves", _pictures(evidence))
    lines += ["### Details", ""]
    details = [
        line
        for section in report.sections
        for line in (
            f"#### {_text(section.title)}: {section.outcome}",
            "",
            *_listed(
                [*(f"**{level}:** {_text(text)}" for level, text in section.findings), *map(_text, section.figures)]
            ),
        )
    ]
    lines += _folded("All findings", details)
    lines += _folded(f"Not checked: {len(report.not_checked)}", _listed(map(_text, report.not_checked)))
    if (packages := report.packages).rows:
        lines += _folded(f"{packages.title}: {len(packages.rows)}", table(packages.header, packages.rows))
    return "\n".join(lines)


def _text(text: str) -> str:
    return markdown(text, whole=True)


def _listed(items: Iterable[str]) -> list[str]:
    lines = [f"- {each}" for each in items]
    return [*lines, ""] if lines else []


def _code(text: str) -> list[str]:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return [fence, displayed(text), fence, ""] if text else []


def _folded(title: str, body: Iterable[str]) -> list[str]:
    """`title` is not escaped, so it holds only our own words."""
    lines = list(body)
    return [f"<details><summary>{title}</summary>", "", *lines, "</details>", ""] if lines else []


def _pictures(evidence: Evidence) -> Iterator[str]:
    for layers in evidence.layers[:1]:
        yield from (f"**{layers.caption}**", "")
        if layers.differ:
            yield from _code(f"{layers.bars(BARS)}\nin the model's order; {BARS_LEGEND}")
            yield from table(*layers.table)
    for header, rows in curves.tables(evidence.curves, evidence.sides, STEPS_SHOWN):
        yield from table(header, rows)
    if charts := [line for curve in evidence.curves for line in _chart(curve)]:
        legend = _text(f"Grey is {evidence.sides[0]}, and blue is {evidence.sides[1]}.")
        yield from _folded("The curves as charts", [legend, "", *charts])


def _chart(curve: curves.Curve) -> list[str]:
    """A Mermaid chart of the steps that both have. Nothing can be escaped there, so it holds only numbers."""
    sides = [(colour, side) for colour, side in zip(COLOURS, curve.sides, strict=True) if side]
    first, last = max(min(side) for _, side in sides), min(max(side) for _, side in sides)
    if first > last:
        return []
    steps = np.unique(np.linspace(first, last, POINTS_CHARTED).round().astype(int))
    theme = {"xyChart": {"plotColorPalette": ",".join(colour for colour, _ in sides)}}
    values = (np.interp(steps, list(side), list(side.values())) for _, side in sides)
    return [
        curve.title,
        "",
        "```mermaid",
        f"%%{{init: {json.dumps({'xyChart': {'height': 220}, 'themeVariables': theme})}}}%%",
        "xychart-beta",
        f"  x-axis step [{', '.join(map(str, steps))}]",
        *(f"  line [{', '.join(map(_plain_number, own))}]" for own in values),
        "```",
        "",
    ]


def _plain_number(value: float) -> str:
    """Mermaid reads no exponent."""
    return np.format_float_positional(value, precision=4, fractional=False, trim="-")
