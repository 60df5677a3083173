"""The answer of `faults`, as the terminal shows it."""

from pathlib import Path

from zeromatrix.base.errors import Exit
from zeromatrix.base.text import displayed_line
from zeromatrix.faults import wording
from zeromatrix.faults.matching import FaultReport
from zeromatrix.pages.terminal import Terminal

STYLES = {Exit.FAILED: "failed", Exit.UNKNOWN: "could-not-tell"}


def show(terminal: Terminal, report: FaultReport, side: str, config: Path | None) -> None:
    subject = (wording.side(report) or side) + (f" with {config}" if config else "")
    style = STYLES.get(report.exit_code, "warning" if report.hits else "passed")
    terminal.say(f"{displayed_line(subject)}: {wording.tally(report)}.", style)
    if doubt := wording.doubt(report):
        terminal.say(displayed_line(doubt), "could-not-tell")
    for hit in report.certain:
        terminal.say(f"\nyes: {hit.fault.entry.effect}", "failed")
        terminal.say(f"  Your config has {', '.join(hit.settings)}.\n  {wording.releases(hit)}")
    if advice := wording.advice(report):
        terminal.say("\n" + " ".join(advice), "bold")
    for hit in report.hits[len(report.certain) :]:
        terminal.say(f"\nmaybe, {wording.condition(hit)}:", "warning")
        terminal.say(f"  {hit.fault.entry.effect}")
        terminal.say(f"  {wording.releases(hit)}", "dim")
    terminal.say("\n" + "\n".join(wording.limits(report)), "dim")
