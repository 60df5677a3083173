"""An answer in the order in which it is read: what to know and do, the evidence, and then the details."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from zeromatrix.base.text import counted
from zeromatrix.comparison.compare import Comparison
from zeromatrix.model.records import Result, Row
from zeromatrix.pages.answers import chain, curves, layers

SYMBOLS = {"go": "✓", "no-go": "✗", "could-not-tell": "?", "warning": "△", "not checked": "–"}
SENTENCE_END = re.compile(r"(?<=\S)\. (?=[A-Z])")
BRIEF_LENGTH = 320


class Brief(NamedTuple):
    """One entry of the first screen. `code` is a line to paste."""

    label: str
    texts: Sequence[str]
    code: str = ""


@dataclass(frozen=True)
class Evidence:
    """What one comparison of two runs saw."""

    title: str
    sides: tuple[str, str]
    chain: list[chain.ChainLink]
    layers: list[layers.Layers]
    curves: list[curves.Curve]

    @classmethod
    def of(cls, title: str, comparison: Comparison, sides: tuple[str, str] = ("OLD", "NEW")) -> "Evidence":
        return cls(title, sides, chain.stops(comparison), layers.pictures(comparison), curves.curves(comparison))


class ReportSection(NamedTuple):
    title: str
    outcome: str
    # Each with its level or status.
    findings: Sequence[tuple[str, str]]
    # What was measured, where that is no finding.
    figures: Sequence[str] = ()


class ReportTable(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Report:
    # Its files are NAME.html and NAME.md.
    name: str
    outcome: str
    headline: str
    briefs: Sequence[Brief]
    # The outcome of each part of an upgrade, or of each axis.
    outcomes: Sequence[tuple[str, str]]
    # That of the row that decides comes first.
    evidence: Sequence[Evidence]
    sections: Sequence[ReportSection]
    not_checked: Sequence[str]
    packages: ReportTable
    # The name and the text of the newest pins that are go.
    pins: tuple[str, str] | None = None
    # The caption and the lines of each drawing that a check has made.
    drawings: Sequence[tuple[str, str]] = ()


def drawings(results: Iterable[Result]) -> list[tuple[str, str]]:
    pictures = {check.name: check.picture for result in results for check in result.checks if check.picture}
    return [(f"What the `{name}` check saw", picture) for name, picture in pictures.items()]


def with_warnings(headline: str, count: int) -> str:
    return f"{headline}, with {counted(count, 'warning')}" if count else headline


def discarded(rows: Iterable[Row]) -> list[Brief]:
    """Nothing if no run tried to change anything outside itself."""
    texts = [sentence(text) for text in dict.fromkeys(row.discarded for row in rows) if text]
    return [Brief("Discarded", texts[:2])] if texts else []


def sentence(text: str) -> str:
    return text if text.endswith((".", "?", "!")) else f"{text}."


def in_brief(text: str) -> str:
    """The first sentence. The details have the whole text."""
    first = SENTENCE_END.split(text, maxsplit=1)[0]
    return sentence(first) if len(first) <= BRIEF_LENGTH else f"{first[:BRIEF_LENGTH].rpartition(' ')[0] or first} ..."
