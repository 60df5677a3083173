"""The `upgrade` command."""

from typing import TYPE_CHECKING, Annotated

import typer

from zeromatrix.base import interrupts
from zeromatrix.base.errors import Interrupted, UsageError
from zeromatrix.cli.answers import give_answer, give_early_answer
from zeromatrix.cli.common import (
    Allowed,
    Json,
    Stages,
    Workloads,
    open_terminal,
)
from zeromatrix.cli.training_options import (
    AFTER_DASHES,
    SIDE,
    Python,
    Ranks,
    Restart,
    Script,
    Steps,
    Writes,
    checked_request,
    publish_matrix,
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
    from zeromatrix.actions.sides.request import present_project
    from zeromatrix.actions.upgrade import command

    if not (new or added):
        raise UsageError("name NEW, or the bump to try, as in: --with transformers==5.27.1")
    request = checked_request(context, [*(stray or []), *context.meta[AFTER_DASHES]])
    asked = command.UpgradeRequest(**vars(request), old=old, new=new, search=not no_search, resume=resume)
    project = present_project(request)

    def before_search(answer: "Answer") -> None:
        give_early_answer(answer, project.results)

    with interrupts.deferred():
        try:
            answer = command.upgrade(asked, project, open_terminal(to_stderr=True), before_search)
        except Interrupted as interrupt:
            raise Interrupted(f"{interrupt}; with --resume, the same command goes on from what was measured") from None
        finally:
            publish_matrix(context, project)
    give_answer(answer, project.results, project.root, as_json)
