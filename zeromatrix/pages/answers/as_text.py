"""A report in the terminal. What a page folds is cut short here."""

import textwrap

from zeromatrix.base.text import some
from zeromatrix.pages.answers import curves
from zeromatrix.pages.answers.chain import ChainLink
from zeromatrix.pages.answers.layers import BARS_LEGEND
from zeromatrix.pages.answers.report import Evidence, Report
from zeromatrix.pages.terminal import Terminal

BARS, STEPS_SHOWN, PACKAGES_SHOWN, NOT_CHECKED_LENGTH = 64, 8, 6, 220


def show_briefs(terminal: Terminal, report: Report) -> None:
    terminal.say(report.headline, report.outcome)
    width = max((len(each.label) for each in report.briefs), default=0) + 2
    for brief in report.briefs:
        for at, text in enumerate(brief.texts):
            terminal.hanging(f"{brief.label}:".ljust(width) if at == 0 else " " * width, text)
            if at == 0 and brief.code:
                terminal.say(f"{' ' * width}  {brief.code}", "bold")


def show(terminal: Terminal, report: Report) -> None:
    start = terminal.lines_written
    show_briefs(terminal, report)
    for caption, picture in report.drawings:
        terminal.say(f"\n{caption}", "bold")
        for line in picture.splitlines():
            terminal.say(f"  {line}")
    for at, evidence in enumerate(report.evidence):
        _show_evidence(terminal, evidence, whole=at == 0)
    for section in report.sections:
        terminal.say(f"\n{section.title}: {section.outcome}", section.outcome)
        for level, text in section.findings:
            terminal.say(f"  {level}: {text}", level)
        for text in section.figures:
            terminal.say(f"  {text}", "dim")
    terminal.say()
    for line in report.not_checked:
        cut = textwrap.shorten(
            line, NOT_CHECKED_LENGTH, break_on_hyphens=False, placeholder=f" ... ({report.name}.md has the rest)"
        )
        terminal.say(f"not checked: {cut}", "skipped")
    if rows := report.packages.rows:
        listed = some([f"{name} {' → '.join(versions[:2])}" for name, *versions in rows], PACKAGES_SHOWN)
        terminal.say(f"{report.packages.title.lower()}: {listed}", "skipped")
    if terminal.has_scrolled_past(start):
        terminal.say()
        show_briefs(terminal, report)


def _show_evidence(terminal: Terminal, evidence: Evidence, whole: bool) -> None:
    terminal.say(f"\n{evidence.title}", "bold")
    terminal.hanging("  ", " → ".join(map(_stop, evidence.chain)))
    if not whole:
        return
    for layers in evidence.layers[:1]:
        terminal.say(f"\n{layers.caption}")
        if layers.differ:
            terminal.say(f"  {layers.bars(BARS)}")
            terminal.say(f"  in the model's order; {BARS_LEGEND}", "dim")
            terminal.table(*layers.table)
    for header, rows in curves.tables(evidence.curves, evidence.sides, STEPS_SHOWN):
        terminal.say()
        terminal.table(header, rows)


def _stop(stop: ChainLink) -> str:
    """The symbol says enough of a link that is the same, or that only follows the break."""
    more = {"same": "", "downstream": stop.note}.get(stop.state, stop.text)
    return f"{stop.symbol} {stop.kind} {more}".rstrip()
