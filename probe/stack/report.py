"""The engine library's own account of the environment."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback

from zeromatrix.protocol.jobs import Job
from zeromatrix.protocol.state import DS_REPORT

from .. import engines
from ..base.reporter import Reporter


class DsReport:
    """Writes `ds_report` beside the job file; on CPU from a fork, while the cell trains."""

    def __init__(self, job: Job, reporter: Reporter) -> None:
        self._path = reporter.folder / DS_REPORT
        self._child = 0
        if reporter.rank != 0 or self._path.exists():  # as an earlier row of the same import wrote it
            return
        if job.accelerator.device_type != "cpu":  # device runtimes don't survive a fork
            self._write()
            return
        self._child = os.fork()
        if self._child == 0:
            try:
                self._write()
            finally:
                os._exit(0)

    def _write(self) -> None:
        partial = self._path.with_suffix(".tmp")
        with partial.open("w", encoding="utf-8") as file, contextlib.redirect_stdout(file):
            try:
                engines.adapter().write_report()
            except Exception:
                traceback.print_exc(file=sys.stdout)
        partial.replace(self._path)

    def wait(self) -> None:
        if self._child:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._child, 0)
