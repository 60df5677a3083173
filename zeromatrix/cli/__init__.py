"""The `zeromatrix` command. Each module imports its action when called, so that `list` stays quick."""

import atexit
import gc
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from zeromatrix import __version__
from zeromatrix.base.errors import Exit, ZeromatrixError
from zeromatrix.base.secrets import remember_arguments, remember_variables
from zeromatrix.base.text import printable
from zeromatrix.cli import bisect, faults, parity, running, setup, shell, upgrading, verdicts
from zeromatrix.cli.common import Paths, complain
from zeromatrix.cli.training_options import WithCommand

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
COMMANDS: dict[str, Callable[..., None]] = {
    "upgrade": upgrading.upgrade,
    "parity": parity.parity,
    "faults": faults.faults,
    "list": running.list_sessions,
    "run": running.run,
    "report": running.report,
    "compare": verdicts.compare,
    "check": verdicts.check,
    "accept": verdicts.accept,
    "bisect": bisect.bisect,
    "shell": shell.shell,
    "doctor": setup.doctor,
    "ci": setup.ci,
    "init": setup.init,
    "schema": setup.schema,
    "clean": setup.clean,
}
for name, command in COMMANDS.items():
    app.command(name, cls=WithCommand if name in ("upgrade", "parity", "init") else None)(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"zeromatrix {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    matrix: Annotated[Path, typer.Option(metavar="FILE", help="The matrix file.")] = Path("matrix.yaml"),
    results: Annotated[Path | None, typer.Option(metavar="DIR", help="By default results/ beside the matrix.")] = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Find the faults in DeepSpeed, DDP and FSDP2 training that raise no error, and the regressions of an upgrade.

    Exit codes: 0 passed or go, 1 a failure or no-go, 2 bad usage or config, 3 could not tell or nothing ran,
    130 interrupted.

    Example: zeromatrix parity -- train.py --deepspeed ds.json
    """
    context.obj = Paths(matrix, results)


def main() -> None:
    gc.set_threshold(100_000)  # a large merge makes millions of records, and none of them is garbage
    atexit.register(gc.freeze)  # spares the last collection, a tenth of a second
    remember_variables(os.environ)
    remember_arguments(sys.argv[1:])
    try:
        app(prog_name="zeromatrix")
    except ZeromatrixError as error:
        complain(str(error))
        sys.exit(error.exit_code)
    except OSError as error:
        complain(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        sys.exit(Exit.UNKNOWN)
    except Exception:  # a bug of ours keeps its traceback, but exit code 1 would read as a verdict
        print(printable(traceback.format_exc()), end="", file=sys.stderr)
        sys.exit(Exit.UNKNOWN)
