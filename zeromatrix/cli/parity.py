"""The `parity` command."""

from typing import Annotated

import typer

from zeromatrix.axes.table import AXES, checked_axis
from zeromatrix.base import interrupts
from zeromatrix.base.errors import Interrupted, UsageError
from zeromatrix.cli.answers import write_pages
from zeromatrix.cli.common import (
    Allowed,
    Json,
    Stages,
    Workloads,
    complain,
    open_terminal,
    print_json,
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


def parity(
    context: typer.Context,
    side: Annotated[
        str | None,
        typer.Argument(
            metavar="[SIDE]",
            help=f"{SIDE} By default the matrix's default stacks, or else the Python on PATH.",
        ),
    ] = None,
    stray: Script = None,
    only: Annotated[
        list[str] | None, typer.Option("--only", metavar="AXIS", help=f"One of {', '.join(AXES)}; repeatable.")
    ] = None,
    added: Annotated[
        list[str] | None, typer.Option("--with", metavar="REQUIREMENT", help="Add or replace a package; repeatable.")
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
    show_sample: Annotated[
        bool, typer.Option("--show-sample", help="Print one sample as the model gets it, with what it is trained on.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Say whether a training is correct: check what it learns, and repeat it in simpler ways that should be the same.

    Example: zeromatrix parity requirements.txt -- train.py --deepspeed ds.json
    """
    from zeromatrix.actions import parity as action
    from zeromatrix.actions.sides.request import present_project
    from zeromatrix.pages import github, tables
    from zeromatrix.pages.answers import as_markdown, as_text, sample
    from zeromatrix.pages.answers import parity as words
    from zeromatrix.pages.output import Output

    if stray or (side and side.endswith(".py") and not side.endswith("setup.py")):
        raise UsageError("put -- before the command, as in: zeromatrix parity requirements.txt -- train.py ARGUMENTS")
    request = checked_request(context, context.meta[AFTER_DASHES])
    try:
        axes = list(dict.fromkeys(checked_axis(name) for option in only or [] for name in option.split(",")))
    except ValueError as error:
        raise UsageError(f"--only: {error}") from None
    project = present_project(request)
    with interrupts.deferred():
        try:
            answer = action.parity(
                request, side, axes, project, open_terminal(to_stderr=True), shows_sample=show_sample
            )
        except Interrupted as interrupt:
            raise Interrupted(f"{interrupt}; with --resume, the same command goes on from what was measured") from None
        finally:
            of_matrix = publish_matrix(context, project)
    report, written = words.report(answer, project.results.absolute()), []
    for result in answer.results if show_sample else ():
        sample.show(open_terminal(as_json), result)
    as_text.show(open_terminal(as_json), report)
    github.add_summary(lambda: as_markdown.render(report))
    try:
        # The matrix may not have this command's side or script.
        rows = {**of_matrix, **{result.row.key: result for result in answer.results}}
        output = Output(project.results)
        written.append(output.write(tables.PARITY_FILE, tables.parity(rows.values())))
        output.warn()
    except OSError as error:  # the verdict stands without it
        complain(f"{tables.PARITY_FILE} could not be written: {error.filename}: {error.strerror}")
    logs = [project.results / "runs" / result.row.run / "log.txt" for result in answer.results if result.row.run]
    write_pages(report, project.results, [*written, *logs])
    if as_json:
        print_json(words.as_json(answer))
    raise typer.Exit(answer.exit_code)
