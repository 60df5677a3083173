"""The `upgrade` command."""

import shlex
from collections.abc import Sequence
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
    AsIs,
    Python,
    Ranks,
    Restart,
    Resume,
    Script,
    Small,
    Steps,
    Strict,
    Writes,
    checked_request,
    publish_matrix,
)

if TYPE_CHECKING:
    from zeromatrix.verdict.answer import Answer


def upgrade(
    context: typer.Context,
    old: Annotated[str, typer.Argument(help=SIDE)],
    new: Annotated[str | None, typer.Argument(help="Likewise; with --with or --new-command, by default OLD.")] = None,
    stray: Script = None,
    added: Annotated[
        list[str] | None,
        typer.Option("--with", metavar="REQUIREMENT", help="Add or replace a package in NEW; repeatable."),
    ] = None,
    new_command: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="NEW's own command line, in quotes; OLD's stands after --.")
    ] = None,
    stages: Stages = None,
    workloads: Workloads = None,
    ranks: Ranks = None,
    steps: Steps = None,
    python: Python = None,
    writes: Writes = None,
    allowed: Allowed = None,
    restart: Restart = None,
    resume: Resume = False,
    strict: Strict = False,
    small: Small = False,
    as_is: AsIs = False,
    no_search: Annotated[bool, typer.Option("--no-search", help="On no-go, don't look for the culprit.")] = False,
    as_json: Json = False,
) -> None:
    """Train on OLD and on NEW, and say whether the upgrade is safe. If not, find the culprit and the newest safe pins.

    Example: zeromatrix upgrade main:requirements.txt requirements.txt -- train.py --deepspeed ds.json
    """
    from zeromatrix.actions.sides.request import present_project
    from zeromatrix.actions.upgrade import command

    if not (new or added or new_command is not None):
        raise UsageError("name NEW, or the bump to try, as in: --with transformers==5.27.1")
    request = checked_request(context, [*(stray or []), *context.meta[AFTER_DASHES]])
    new_script = [] if new_command is None else _words_of(new_command, request.script)
    asked = command.UpgradeRequest(**vars(request), old=old, new=new, new_script=new_script, search=not no_search)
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


def _words_of(new_command: str, old_command: Sequence[str]) -> list[str]:
    if not old_command:
        raise UsageError("--new-command needs OLD's command after --")
    try:
        words = shlex.split(new_command.replace("\\\r\n", " ").replace("\\\n", " "))
    except ValueError as error:
        raise UsageError(f"--new-command: {str(error).lower()}") from None
    if not words:
        raise UsageError("--new-command is empty")
    return words
