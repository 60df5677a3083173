"""The commands `list`, `run` and `report`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from zeromatrix.base import interrupts
from zeromatrix.base.errors import Exit, UsageError
from zeromatrix.cli.common import Json, Names, Swaps, Workloads, complain, load_project, open_terminal, print_json
from zeromatrix.model.records import Row


def list_sessions(context: typer.Context, names: Names = None, as_json: Json = False) -> None:
    """List the sessions; * marks those that run by default.

    Example: zeromatrix list xpu-zero3 --json
    """
    project = load_project(context)
    sessions = project.select(names) if names else project.sessions
    if not as_json:
        print("\n".join(f"{'*' if session.default else '-'} {session.name}" for session in sessions))
        return
    print_json(
        [
            {
                "name": each.name,
                "accelerator": each.stack.accelerator.name,
                "stack": each.stack.name,
                "stage": each.stage,
                "default": each.default,
            }
            for each in sessions
        ]
    )


def _job_count(text: str) -> int:
    if text == "auto":
        return len(os.sched_getaffinity(0))
    if not text.isdecimal() or int(text) < 1:
        raise UsageError(f"-j takes a number from 1 up, or auto, not {text!r}")
    return int(text)


def run(
    context: typer.Context,
    names: Names = None,
    workloads: Workloads = None,
    swaps: Swaps = None,
    refresh: Annotated[bool, typer.Option("--refresh", help="Resolve version ranges again, and rebuild.")] = False,
    install_only: Annotated[
        bool, typer.Option("--install-only", help="Only build the environments; needs no device.")
    ] = False,
    no_install: Annotated[bool, typer.Option("--no-install", "-R", help="Take git branches as last resolved.")] = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Only what lacks a result for its present definition.")
    ] = False,
    jobs: Annotated[str, typer.Option("--jobs", "-j", metavar="N", help="Sessions side by side, or auto.")] = "1",
    slurm: Annotated[bool, typer.Option("--slurm", help="Send each session to Slurm.")] = False,
    install_first: Annotated[
        bool, typer.Option("--install-first", help="With --slurm: build the environments here.")
    ] = False,
    run_id: Annotated[str, typer.Option(hidden=True)] = "",
    as_json: Json = False,
) -> None:
    """Run sessions, by default those that a bare `nox` runs, and show the matrix.

    Example: zeromatrix run 'cpu-zero2(torch2.13)' --with deepspeed==0.18.2
    """
    project, count = load_project(context), _job_count(jobs)
    sessions = project.select(names or [])
    if install_first and not slurm:
        raise UsageError("--install-first goes with --slurm; to build and not run, use --install-only")
    from zeromatrix.actions import report, run
    from zeromatrix.pages.terminal import in_ci

    terminal = open_terminal(as_json)
    required = bool(run_id or (names and in_ci()))
    options = run.Options(
        workloads or [],
        swaps or [],
        "with",
        refresh,
        install_only,
        no_install,
        resume,
        required=required,
        run_id=run_id,
    )
    plans = run.plan(project, sessions, options)
    rows: list[Row] = []
    with interrupts.deferred():
        if slurm and not install_only:
            from zeromatrix.actions.slurm import run_on_slurm

            if install_first:
                plans, rows = run.install_first(project, plans, options, terminal, count)
                options = replace(options, no_install=True, refresh=False)
            rows += run_on_slurm(project, plans, options, terminal)
        else:
            rows = run.run_all(project, plans, options, terminal, count)
        code = Exit.INTERRUPTED if interrupts.requested() else run.outcome(rows, options)
    if not run_id:
        try:
            report.finish(project, rows, terminal)
        except OSError as error:
            complain(f"the matrix could not be written: {error}")
            code = code or Exit.UNKNOWN
    if as_json:
        print_json([row.public() for row in rows])
    raise typer.Exit(code)


def report(
    context: typer.Context,
    names: Names = None,
    history: Annotated[Path | None, typer.Option(metavar="DIR", help="Earlier results, for the charts only.")] = None,
    as_json: Json = False,
) -> None:
    """Merge the run folders and show the matrix. A named session without a result is an error.

    Example: zeromatrix --results nightly report
    """
    project = load_project(context)
    from zeromatrix.actions import report

    merged = report.report(project, open_terminal(as_json), names or [], history)
    if as_json:
        print_json([row.public() for row in merged.rows])
    raise typer.Exit(report.report_exit_code(merged))
