"""The `faults` command."""

from pathlib import Path
from typing import Annotated

import typer

from zeromatrix.cli.common import Json, open_terminal, print_json
from zeromatrix.cli.training_options import SIDE


def faults(
    context: typer.Context,
    side: Annotated[str, typer.Argument(metavar="SIDE", help=f"{SIDE} Or releases, such as deepspeed==0.18.2.")],
    config: Annotated[
        Path | None, typer.Argument(metavar="[DS_CONFIG]", help="Your DeepSpeed config, or an accelerate file.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Say which known faults these releases have with this config, and which release is without them. Nothing runs.

    Exit codes: 1 a fault applies, 3 the release of DeepSpeed is not in the catalogue, else 0.

    Example: zeromatrix faults requirements.txt ds.json
    """
    from zeromatrix.actions import faults as action
    from zeromatrix.faults import wording
    from zeromatrix.pages import faults as page

    report = action.of_side(side, config, context.obj.matrix)
    if as_json:
        print_json(wording.report_json(report))
    else:
        page.show(open_terminal(), report, side, config)
    raise typer.Exit(report.exit_code)
