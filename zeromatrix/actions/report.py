"""Merges, writes the derived files and shows the matrix; also what ends every run."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from zeromatrix.actions.run import compare_commands
from zeromatrix.base.errors import Exit
from zeromatrix.base.files import shown
from zeromatrix.cells.project import Project
from zeromatrix.model.records import Absence, Row, exit_code
from zeromatrix.pages import github
from zeromatrix.pages.screens import show_matrix
from zeromatrix.pages.terminal import Terminal
from zeromatrix.store.merge import Merged


def command_line(project: Project) -> str:
    """`zeromatrix`, with the options that lead to this project from the working folder."""
    words = ["zeromatrix"]
    if project.matrix.path != Path.cwd() / "matrix.yaml":
        words += ["--matrix", shown(project.matrix.path)]
    if project.results != project.root / "results":
        words += ["--results", shown(project.results)]
    return shlex.join(words)


def report(
    project: Project, terminal: Terminal, expected: Sequence[str] = (), history: Path | None = None, front: str = ""
) -> Merged:
    from zeromatrix.pages.publish import publish  # a run that skips everything needs none of it

    merged = publish(project, project.select(expected) if expected else (), history)
    show_matrix(terminal, merged, front or command_line(project), project.default_workloads)
    github.show_matrix(terminal, merged, project.root)
    return merged


def report_exit_code(merged: Merged) -> Exit:
    """Trials are experiments: they don't decide."""
    return exit_code(row for row in merged.rows if not row.trial)


def finish(
    project: Project, rows: Sequence[Row], terminal: Terminal, front: str = "", show_anyway: bool = False
) -> None:
    """Ends a run that gave `rows`."""
    ran = any(row.status != "skipped" for row in rows)
    if ran or show_anyway:
        # Loaded again: matrix.yaml may have been edited meanwhile.
        report(Project.load(project.matrix.path, project.results), terminal, front=front)
    for command in compare_commands(project, rows, command_line(project)):
        terminal.say(f"Compare: {command}", "bold")
    reasons = list(dict.fromkeys(row.error for row in rows))
    if reasons and not ran and not any(row.absence is Absence.INSTALLED for row in rows):
        terminal.say(f"Nothing ran: {reasons[0] if len(reasons) == 1 else 'every session was skipped'}", "warning")
