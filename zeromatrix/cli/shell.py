"""The `shell` command."""

import os
import shlex
from typing import Annotated

import typer

from zeromatrix.base.errors import UsageError
from zeromatrix.cli.common import Swaps, load_project, open_terminal


def shell(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A stack or a session.")],
    command: Annotated[list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="By default a shell.")] = None,
    workload: Annotated[str | None, typer.Option(metavar="NAME", help="By default the first.")] = None,
    swaps: Swaps = None,
    repeat: Annotated[bool, typer.Option("--repeat", help="Run the row here, and store nothing.")] = False,
) -> None:
    """Open a shell in a stack's environment, or run a command there. It exits as that does.

    Example: zeromatrix shell torch2.13 -- ds_report
    """
    project = load_project(context)
    from zeromatrix.actions import run, shell

    if repeat and command:
        raise UsageError("--repeat takes no command")
    options = run.Options([workload] if workload else [], swaps or [])
    (planned,) = run.plan(project, [shell.session_named(project, name)], options)
    if not planned.tasks:
        raise UsageError(f"{planned.session.name}: {run.NO_WORKLOAD}")
    task, terminal = planned.tasks[0], open_terminal(to_stderr=True)
    with shell.inside(project, task, terminal) as inside:
        if repeat and not inside.repeat:
            raise UsageError(
                f"only a module or a plain Python script on one node can be repeated, and {task.key} is none"
            )
        if not command:
            terminal.say(f"This is the environment of {task.key}: {inside.variables['VIRTUAL_ENV']}/bin/python")
        if inside.repeat and not command:
            terminal.say(f"In this shell, the row is repeated by:\n  {shlex.join(inside.repeat)}")
        words = inside.repeat if repeat else command or [os.environ.get("SHELL") or "sh"]
        code = shell.run(words, inside.variables)
        raise typer.Exit(inside.outcome() if repeat else code)
