"""Writes and removes an answer's files."""

from pathlib import Path

from zeromatrix.base.files import write_whole
from zeromatrix.pages.answers import as_html, as_markdown
from zeromatrix.pages.answers.report import Report
from zeromatrix.pages.output import RESULTS_IGNORE, Output

UPGRADE, PARITY, PINS = "upgrade", "parity", "upgrade-requirements.txt"


def prepare(folder: Path, name: str) -> None:
    """Removes an earlier answer, which would be taken for that of a command that then doesn't come to its end."""
    if not folder.exists():
        write_whole(folder / ".gitignore", RESULTS_IGNORE)
    output = Output(folder)
    # The pins first, as they may be known only by the page.
    if name == UPGRADE:
        output.remove(PINS)
    for file in (f"{name}.md", f"{name}.html"):
        output.remove(file)


def write(folder: Path, report: Report) -> list[Path]:
    """Pins from an earlier answer are removed, as they would be taken for this one's."""
    output, pins = Output(folder), []
    if report.pins:
        pins.append(output.write(PINS, report.pins[1]))
    elif report.name == UPGRADE:
        output.remove(PINS)
    page = output.write(f"{report.name}.html", as_html.render(report))
    written = [page, output.write(f"{report.name}.md", as_markdown.render(report)), *pins]
    output.warn()
    return written
