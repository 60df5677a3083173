"""Imports the stack and reports its versions."""

from __future__ import annotations

from zeromatrix.protocol.jobs import Job

from ..base.reporter import Reporter
from ..stack.importing import import_stack
from ..stack.report import DsReport


def run(job: Job, reporter: Reporter) -> None:
    import_stack(job, reporter)
    DsReport(job, reporter).wait()
