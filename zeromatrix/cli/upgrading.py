"""The `upgrade` command."""

from typing import TYPE_CHECKING, Annotated

import typer

from zeromatrix.base import interrupts
from zeromatrix.base.errors import Interrupted, UsageError
from zeromatrix.cli.answers import Allowed, checked_allowances, give_answer, give_early_answer
from zeromatrix.cli.common import Json, Stages, Workloads, load_project, open_terminal
from zeromatrix.matrix.schema import MOST_RANKS, python_specifier
from zeromatrix.matrix.script import restart_words

if TYPE_CHECKING:
    from zeromatrix.verdict.answer import Answer

SideArgument = Annotated[str, typer.Argument(help="A stack, a requirements or lock file, or REF:PATH.")]


def upgrade(
    context: typer.Context,
    old: SideArgument,
    new: SideArgument,
    script: Annotated[
        list[str] | None, typer.Argument(metavar="[-- SCRIPT [ARGUMENT]...]", help="By default the matrix's workloads.")
    ] = None,
    stages: Stages = None,
    workloads: Workloads = None,
    ranks: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=MOST_RANKS, help="Ranks on both sides; 2 if they fit.")
    ] = None,
    steps: Annotated[int | None, typer.Option(metavar="N", min=1, help="Steps on both sides.")] = None,
    python: Annotated[str | None, typer.Option(metavar="V", help="The Python of both sides.")] = None,
    writes: Annotated[
        list[str] | None,
        typer.Option("--writes", metavar="PATH", help="A real file or folder that the runs may change; repeatable."),
    ] = None,
    allowed: Allowed = None,
    restart: Annotated[
        str | None, typer.Option(metavar="ARGS", help="Arguments with which the script after -- resumes from {output}.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Reuse stored runs, as after an interrupt.")] = False,
    no_search: Annotated[bool, typer.Option("--no-search", help="On no-go, don't look for the culprit.")] = False,
    as_json: Json = False,
) -> None:
    """Train on OLD and on NEW, and say whether the upgrade is safe. If not, find the culprit and the newest safe pins.

    Example: zeromatrix upgrade main:requirements.txt requirements.txt -- train.py --deepspeed ds.json
    """
    from zeromatrix.actions.upgrade import command, sides
    from zeromatrix.pages.publish import publish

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
    paths = context.obj
    request = sides.Request(
        old,
        new,
        paths.matrix,
        paths.results,
        script or [],
        stages or [],
        workloads or [],
        ranks,
        steps,
        python,
        not no_search,
        writes or [],
        checked_allowances(allowed),
        resume,
        restart,
    )
    project = sides.present_project(request)

    def before_search(answer: "Answer") -> None:
        give_early_answer(answer, project.results)

    with interrupts.deferred():
        try:
            answer = command.upgrade(request, project, open_terminal(to_stderr=True), before_search)
        except Interrupted as interrupt:
            raise Interrupted(f"{interrupt}; with --resume, the same command goes on from what was measured") from None
        finally:
            if paths.matrix.exists() and project.results.exists():
                publish(load_project(context))
    give_answer(answer, project.results, project.root, as_json)
