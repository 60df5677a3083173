"""Stores results, and says how each run ended."""

from collections.abc import Sequence
from typing import Any

from zeromatrix.base.log import Log
from zeromatrix.cells.project import Project
from zeromatrix.model.records import Absence, Result, Row
from zeromatrix.pages import names, summary
from zeromatrix.pages.terminal import Terminal
from zeromatrix.store import losses, runs

# A skipped check's reason stands in a row's line up to this length. The summary has every reason.
SHORT_REASON = 40


def store(
    project: Project,
    start: runs.Start,
    results: Sequence[Result],
    reports: dict[str, Any],
    log: Log,
    terminal: Terminal,
) -> list[Row]:
    try:
        stored = runs.write(project.results, start, results, reports, log.text())
    except OSError as error:
        for result in results:
            losses.mark(project.results, result.row.key, losses.Loss(start.time, error.strerror or str(error)))
        cause = f"the result could not be stored in {project.results}: {error.strerror}"
        terminal.say(f"{results[0].row.key.session}: error: {cause}", "error")
        return [
            result.row.changed(status="failed" if result.row.status == "failed" else "error", error=cause)
            for result in results
        ]
    for result in stored:
        losses.clear(project.results, result.row.key)
    return [result.row for result in stored]


def say_stored(terminal: Terminal, row: Row) -> None:
    terminal.say(f"{names.run(row.key, row.trial)}: {row.status} in an earlier run", row.status)


def say_result(terminal: Terminal, result: Result, name: str = "") -> None:
    row, name = result.row, name or names.run(result.row.key, result.row.trial)
    if row.status == "skipped":
        terminal.say(f"{name}: {row.error if row.absence is Absence.INSTALLED else f'skipped: {row.error}'}", "skipped")
        return
    seconds = "" if row.seconds is None else f" ({row.seconds:.0f} s)"
    cause = row.error or (row.compile_error if row.compiled is False else "")
    skipped: dict[str, list[str]] = {}
    # A trial turns off the checks that it doesn't need.
    for check in (
        skipped_check
        for skipped_check in summary.not_checked(result)
        if not (row.trial and skipped_check.cause == "turned off")
    ):
        skipped.setdefault(check.detail if len(check.detail) <= SHORT_REASON else "", []).append(
            names.plain(check.name)
        )
    listed = "; ".join(f"{', '.join(checks)} ({why})" if why else ", ".join(checks) for why, checks in skipped.items())
    unchecked = f"; skipped checks: {listed}" if skipped else ""
    terminal.say(f"{name}: {summary.cell_text(result)}{seconds}{f': {cause}' if cause else ''}{unchecked}", row.status)
