"""The commands `compare`, `check` and `accept`."""

import shlex
from contextlib import suppress
from typing import Annotated

import typer

from zeromatrix.base import interrupts
from zeromatrix.base.errors import UsageError
from zeromatrix.base.files import shown
from zeromatrix.base.text import counted
from zeromatrix.cli.answers import give_answer, verdict_json
from zeromatrix.cli.common import (
    Allowed,
    Json,
    Names,
    Stages,
    Workloads,
    checked_allowances,
    checked_stages,
    load_project,
    open_terminal,
    print_json,
)

StoredSideArgument = Annotated[str, typer.Argument(help="STACK, ACCELERATOR/STACK, a cell or a results folder.")]


def compare(
    context: typer.Context,
    old: StoredSideArgument,
    new: StoredSideArgument,
    stages: Stages = None,
    workloads: Workloads = None,
    allowed: Allowed = None,
    as_json: Json = False,
) -> None:
    """Say go, no-go or could-not-tell for the step from OLD to NEW, and why.

    Example: zeromatrix compare torch2.3 torch2.13
    """
    from zeromatrix.actions.compare import compare
    from zeromatrix.actions.run_maker import RunMaker, command_runs

    with interrupts.deferred(), command_runs(RunMaker(open_terminal(to_stderr=True))) as (runs, _):
        answer = compare(
            old,
            new,
            lambda: load_project(context),
            runs,
            stages=checked_stages(stages),
            workloads=workloads or [],
            allowed=checked_allowances(allowed),
        )
    root = context.obj.matrix.resolve().parent
    with suppress(UsageError):  # so that pins which a stack installs count as an input, also between two folders
        load_project(context)
    give_answer(answer, context.obj.results or root / "results", root, as_json)


def check(context: typer.Context, names: Names = None, as_json: Json = False) -> None:
    """Compare the results with results/baseline.csv; with names, only those sessions.

    Example: zeromatrix check cpu-zero3
    """
    project = load_project(context)
    from zeromatrix.actions.report import command_line
    from zeromatrix.pages import github
    from zeromatrix.pages.screens import show_findings
    from zeromatrix.verdict import baseline
    from zeromatrix.verdict.check import check

    verdict, terminal = check(project, names or []), open_terminal(as_json)
    show_findings(terminal, verdict)
    github.show_verdict(terminal, verdict, project.root)
    accept = f"{command_line(project)} {shlex.join(['accept', *(names or [])])}"
    if not baseline.path_of(project).exists():
        terminal.say(f"There is no baseline yet; write one with: {accept}")
    elif any(finding.level == "gain" for finding in verdict.findings) or any(
        pair.old is None for pair in verdict.pairs
    ):
        terminal.say(f"To accept the gains and any new rows: {accept}")
    terminal.say(
        f"Verdict: {verdict.outcome} for {counted(len(verdict.pairs), 'row')} against the baseline", verdict.outcome
    )
    if as_json:
        print_json(verdict_json(verdict))
    raise typer.Exit(verdict.exit_code)


def accept(context: typer.Context, names: Names = None, as_json: Json = False) -> None:
    """Write the present results to results/baseline.csv; with names, only those sessions.

    Example: zeromatrix accept
    """
    project = load_project(context)
    from zeromatrix.verdict import baseline
    from zeromatrix.verdict.check import accept

    accepted, terminal = accept(project, names or []), open_terminal(as_json)
    for key in accepted.dropped:
        terminal.say(f"Dropped {key}: matrix.yaml no longer defines it.")
    kept = f", and kept {len(accepted.kept)} that did not run here" if accepted.kept else ""
    terminal.say(f"Accepted {counted(len(accepted.written), 'row')} into {shown(baseline.path_of(project))}{kept}.")
    if as_json:
        print_json({name: [key._asdict() for key in keys] for name, keys in vars(accepted).items()})
