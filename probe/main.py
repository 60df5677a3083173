"""Runs the task of a job file, and reports how it ended."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import os
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import NoReturn

from .protocol import Job
from .reporter import Reporter
from .stops import as_stop


def main(path: str) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # sent at a timeout, so that the log shows the hang
    reporter = Reporter(Path(path).parent)
    reporter.publish()
    try:
        job = Job.loads(Path(path).read_text(encoding="utf-8"))
        importlib.import_module(f"{__package__}.tasks.{job.task}").run(job, reporter)
    except BaseException as error:
        end(reporter, error)
    end(reporter)


def end(reporter: Reporter, error: BaseException | None = None) -> NoReturn:
    try:
        if error is None:
            reporter.publish(status="passed")
        else:
            traceback.print_exception(type(error), error, error.__traceback__)
            stop = as_stop(error)
            phase = stop.phase or reporter.state.phase
            reporter.publish(status=stop.status, error=str(stop), phase=phase, ended=time.time())
    except OSError as unwritable:
        print(unwritable, file=sys.stderr)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    # The result is on disk; interpreter teardown is slow, and can hang in a process group.
    os._exit(0)
