"""Runs `python -m zeromatrix` in a fork of an interpreter that has its libraries loaded.

Importing them takes over a second, and most commands of the tests a tenth. Each command is still a process of its
own, with its own folder, variables, output and exit code, and nothing of it stays for the next.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

# Of zeromatrix only what every command imports first, so that a fault in a later import still shows.
MODULES = (
    "zeromatrix.cli",
    "filelock",
    "jinja2",
    "pandas",
    "psutil",
    "rich.console",
    "rich.live",
    "rich.table",
    "junitparser",
    "uv",
    "tomli_w",
)
LONGEST_SECONDS = 3000


@functools.cache
def _server():
    server = subprocess.Popen(
        [sys.executable, "-m", __name__],
        cwd=Path(__file__).parents[2],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(server.communicate)
    return server


def run(words, folder, variables):
    """Gives the exit code, the output and the error output."""
    with tempfile.TemporaryDirectory() as scratch:
        outputs = [Path(scratch, name) for name in ("out", "err")]
        job = {"words": words, "folder": folder, "variables": variables, "outputs": outputs}
        print(json.dumps(job, default=str), file=_server().stdin, flush=True)
        return int(_server().stdout.readline()), *(path.read_text() for path in outputs)


def _become(words, folder, variables, outputs):
    signal.alarm(LONGEST_SECONDS)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None
    sys.argv[1:] = words
    runpy.run_module("zeromatrix", run_name="__main__", alter_sys=True)


def _serve():
    for module in MODULES:
        importlib.import_module(module)
    gc.freeze()
    for line in sys.stdin:
        if not (child := os.fork()):
            _become(**json.loads(line))
            return
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    _serve()
