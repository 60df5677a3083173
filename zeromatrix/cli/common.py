"""What the commands share."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from zeromatrix.base.errors import UsageError
from zeromatrix.base.secrets import mask_addresses
from zeromatrix.base.text import printable
from zeromatrix.cells.project import Project
from zeromatrix.model.differences import checked_allowance
from zeromatrix.protocol import stages

if TYPE_CHECKING:
    from zeromatrix.pages.terminal import Terminal

Names = Annotated[
    list[str] | None, typer.Argument(metavar="[NAME]...", help="Sessions or families; * matches any text.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON alone on standard output.")]
Stages = Annotated[
    list[str] | None,
    typer.Option("--stage", metavar="STAGE", help="Only this stage: 0 to 3, ddp or fsdp2; repeatable."),
]
Workloads = Annotated[
    list[str] | None, typer.Option("--workload", metavar="NAME", help="Only this workload; repeatable.")
]
Swaps = Annotated[
    list[str] | None, typer.Option("--with", metavar="REQUIREMENT", help="Try this in place of the stack's own.")
]
Allowed = Annotated[
    list[str] | None,
    typer.Option(
        "--allow", metavar="KIND[:NAME]", help="A difference that is intended, as in `gates.allow`; repeatable."
    ),
]


@dataclass(frozen=True)
class Paths:
    matrix: Path
    results: Path | None


def checked_stages(typed: list[str] | None) -> list[stages.Stage]:
    try:
        return list(map(stages.parsed, typed or []))
    except ValueError as error:
        raise UsageError(f"--stage: {error}") from None


def checked_allowances(typed: list[str] | None) -> list[str]:
    try:
        return list(map(checked_allowance, typed or []))
    except ValueError as error:
        raise UsageError(f"--allow: {error}") from None


def load_project(context: typer.Context) -> Project:
    return Project.load(context.obj.matrix, context.obj.results)


def open_terminal(to_stderr: bool = False) -> "Terminal":
    from zeromatrix.pages.terminal import Terminal

    return Terminal(to_stderr)


def complain(message: str) -> None:
    open_terminal(to_stderr=True).say(f"zeromatrix: {printable(message)}", "failed")


def _masked(value: object) -> object:
    if isinstance(value, dict):
        return {key: _masked(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_masked, value))
    return mask_addresses(value) if isinstance(value, str) else value


def print_json(value: object, verbatim: bool = False) -> None:
    """`verbatim` is for commands that another program is to run, which need their addresses whole."""
    # Escaped so that a CI log can't read a `##[command]` into it; the JSON means the same.
    print(json.dumps(value if verbatim else _masked(value), indent=1).replace("##[", "#\\u0023["))
