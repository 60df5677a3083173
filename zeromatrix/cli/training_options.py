"""The options with which `upgrade` and `parity` are told what to train."""

from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from zeromatrix.base.errors import UsageError
from zeromatrix.cells.project import Project
from zeromatrix.cli.common import checked_allowances, checked_stages, load_project
from zeromatrix.matrix.schema import MOST_RANKS, python_specifier
from zeromatrix.matrix.script import restart_words
from zeromatrix.model.records import Key, Result

if TYPE_CHECKING:
    from zeromatrix.actions.sides.request import Request

AFTER_DASHES = "zeromatrix.script"
SIDE = "A stack, a requirements, project or lock file, REF:PATH, REF:STACK, or an environment."


class WithCommand(TyperCommand):
    """The parser drops the `--`, and would take what follows it for an argument that was left out."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        ctx.meta[AFTER_DASHES] = args[at + 1 :]
        return super().parse_args(ctx, args[:at])


Script = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[-- COMMAND]", help="The line that starts your training; by default the matrix's workloads."
    ),
]
Ranks = Annotated[
    int | None, typer.Option(metavar="N", min=1, max=MOST_RANKS, help="The ranks; by default the launcher's, or 2.")
]
Steps = Annotated[int | None, typer.Option(metavar="N", min=1, help="The steps of each run.")]
Python = Annotated[str | None, typer.Option(metavar="V", help="The version of Python.")]
Writes = Annotated[
    list[str] | None,
    typer.Option("--writes", metavar="PLACE", help="A path or an address that the runs may really change; repeatable."),
]
Restart = Annotated[
    str | None, typer.Option(metavar="ARGS", help="Arguments with which the script after -- resumes from {output}.")
]
Resume = Annotated[bool, typer.Option("--resume", help="Reuse stored runs, as after an interrupt.")]
Strict = Annotated[bool, typer.Option("--strict", help="A warning is no-go.")]
AsIs = Annotated[bool, typer.Option("--as-is", help="Adapt nothing to this machine: no device, kernel or model.")]
Small = Annotated[bool, typer.Option("--small", help="Train a small copy of the model, even if the real one fits.")]


def checked_request(context: typer.Context, script: list[str]) -> "Request":
    """From the options that both commands declare under the same names."""
    from zeromatrix.actions.sides.request import Request

    typed = context.params
    _check(script, typed["python"], typed["restart"])
    if typed["as_is"] and typed["small"]:
        raise UsageError("--small is an adaptation, and --as-is turns them all off; leave one out")
    return Request(
        context.obj.matrix,
        context.obj.results,
        script,
        stages=checked_stages(typed["stages"]),
        allowed=checked_allowances(typed["allowed"]),
        workloads=typed["workloads"] or (),
        writes=typed["writes"] or (),
        added=typed["added"] or (),
        **{name: typed[name] for name in ("ranks", "steps", "python", "restart", "resume", "strict", "as_is", "small")},
    )


def _check(script: list[str], python: str | None, restart: str | None) -> None:
    try:
        python_specifier(python or "3")
    except ValueError as error:
        raise UsageError(f"--python: {error}") from None
    if restart is not None:
        if not script:
            raise UsageError("--restart goes with a script after --; a workload of matrix.yaml has the key `restart`")
        try:
            restart_words(restart)
        except ValueError as error:
            raise UsageError(f"--restart: {error}") from None


def publish_matrix(context: typer.Context, project: Project) -> dict[Key, Result]:
    """Renews the matrix's pages, if there is a matrix.yaml, and gives its rows. `project` may have another workload."""
    from zeromatrix.pages.publish import publish

    return publish(load_project(context)).results if context.obj.matrix.exists() and project.results.exists() else {}
