"""Runs a script's command line in this process, as Python would, and says where an exception came from."""

from __future__ import annotations

import os
import runpy
import sys
import traceback
from pathlib import Path

from zeromatrix.protocol.launching import LOCAL_RANK

from ..base.stops import StackFailed, blamed
from ..compiling.breaks import Places, locate


def run_script(words: list[str], places: Places) -> None:
    """Returns if the script ends well."""
    command = [word.replace(LOCAL_RANK, os.environ.get("LOCAL_RANK", "0")) for word in words]
    try:
        if command[0] == "-m":
            sys.argv = command[1:]
            sys.path.insert(0, os.getcwd())
            runpy.run_module(command[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = list(command)
            sys.path.insert(0, os.path.dirname(os.path.realpath(command[0])))
            runpy.run_path(os.path.abspath(command[0]), run_name="__main__")
    except BaseException as error:
        if isinstance(error, SystemExit) and error.code in (None, 0):
            return
        place = _users_line(error, places)
        if (refusal := _refusal_of_arguments(error)) is not None:
            raise StackFailed(f"the script refused its arguments: {refusal}{place}", cause="arguments") from error
        raise blamed(error, place) from error


def _refusal_of_arguments(error: BaseException) -> str | None:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        # argparse prints its message and exits.
        if Path(frame.f_code.co_filename).name == "argparse.py" and frame.f_code.co_name == "error":
            return str(frame.f_locals.get("message"))
    raisers = [frame.name for frame in traceback.extract_tb(error.__traceback__)[-1:]]
    return str(error) if raisers == ["parse_args_into_dataclasses"] else None  # transformers' own parser


def _users_line(error: BaseException, places: Places) -> str:
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        owner, file = locate(frame.filename, places)
        if owner == "user":
            return f" (at {file}:{frame.lineno}: {frame.line})"
    return ""
