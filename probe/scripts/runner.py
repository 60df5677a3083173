"""Runs a script's command line in this process, as Python would, and says where an exception came from."""

from __future__ import annotations

import os
import runpy
import sys
import traceback
from pathlib import Path

from zeromatrix.protocol.launching import LOCAL_RANK

from ..base.stops import CouldNotTell, StackFault, describe, is_the_machine
from ..compiling.breaks import Places, locate


def run_script(words: list[str], places: Places) -> None:
    """Returns if the script ends well."""
    command = [word.replace(LOCAL_RANK, os.environ["LOCAL_RANK"]) for word in words]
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
        blame = CouldNotTell if is_the_machine(error) else StackFault
        raise blame(f"{_cause(error)}{_users_line(error, places)}") from error


def _cause(error: BaseException) -> str:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        # argparse prints its message and exits.
        if Path(frame.f_code.co_filename).name == "argparse.py" and frame.f_code.co_name == "error":
            return f"the script refused its arguments: {frame.f_locals.get('message')}"
    return describe(error)


def _users_line(error: BaseException, places: Places) -> str:
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        owner, file = locate(frame.filename, places)
        if owner == "user":
            return f" (at {file}:{frame.lineno}: {frame.line})"
    return ""
