"""The `upgrade` command."""

from typing import TYPE_CHECKING, Annotated

import typer

from zeromatrix.base import interrupts
from zeromatrix.base.errors import Interrupted, UsageError
from zeromatrix.cli.answers import Allowed, checked_allowances, give_answer, give_early_answer
from zeromatrix.cli.common import Json, Stages, Workloads, checked_stages, load_project, open_terminal
from zeromatrix.cli.training_options import (
    AFTER_DASHES,
    SIDE,
    Python,
    Ranks,
    Restart,
    Script,
    Steps,
    Writes,
    check_options,
)

if TYPE_CHECKING:
    from zeromatrix.verdict.answer import Answer


def upgrade(
    context: typer.Context,
    old: Annotated[str, typer.Argument(help=SIDE)],
    new: Annotated[str | None, typer.Argument(help="Likewise; with --with, by default OLD.")] = None,
    stray: Script = None,
    added: Annotated[
        list[str] | None,
        typer.Option("--with", metavar="REQUIREMENT", help="Add or replace a package in NEW; repeatable."),
    ] = None,
    stages: Stages = None,
    workloads: Workloads = None,
    ranks: Ranks = None,
    steps: Steps = None,
    python: Python = None,
    writes: Writes = None,
    allowed: Allowed = None,
    restart: Restart = None,
    resume: Annotated[bool, typer.Option("--resume", help="Reuse stored runs, as after an interrupt.")] = False,
    no_search: Annotated[bool, typer.Option("--no-search", help="On no-go, don't look for the culprit.")] = False,
    as_json: Json = False,
) -> None:
    """Train on OLD and on NEW, and say whether the upgrade is safe. If not, find the culprit and the newest safe pins.

    Example: zeromatrix upgrade main:requirements.txt requirements.txt -- train.py --deepspeed ds.json
    """
    from zeromatrix.actions.sides.naming import present_project
    from zeromatrix.actions.upgrade import command
    from zeromatrix.pages.publish import publish

    if not (new or added):
        raise UsageError("name NEW, or the bump to try, as in: --with transformers==5.27.1")
    script = [*(stray or []), *context.meta[AFTER_DASHES]]
    check_options(script, python, restart)
    paths = context.obj
    request = command.UpgradeRequest(
        paths.matrix,
        paths.results,
        script,
        checked_stages(stages),
        workloads or [],
        ranks,
        steps,
        python,
        writes or [],
        checked_allowances(allowed),
        restart,
        added or [],
        old=old,
        new=new,
        search=not no_search,
        resume=resume,
    )
    project = present_project(request)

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
