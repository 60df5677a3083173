"""Runs the task of a job file, and reports how it ended."""

from __future__ import annotations

import faulthandler
import importlib
import signal
from pathlib import Path
from typing import NoReturn

from zeromatrix.protocol.jobs import Job

from .base.reporter import Reporter


def main(path: str) -> NoReturn:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # sent at a timeout, so that the log shows the hang
    reporter = Reporter(Path(path).parent)
    reporter.publish()
    try:
        job = Job.loads(Path(path).read_text(encoding="utf-8"))
        importlib.import_module(f"{__package__}.tasks.{job.task}").run(job, reporter)
    except BaseException as error:
        reporter.end(error)
    reporter.end()
