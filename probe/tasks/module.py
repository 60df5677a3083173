"""Trains a module workload under ZeRO and torch.compile, then runs its checks."""

from __future__ import annotations

from ..imports import record_imports
from ..protocol import ModuleJob
from ..reporter import Reporter
from ..stack import DsReport, import_stack, start_distributed


def run(job: ModuleJob, reporter: Reporter) -> None:
    record_imports(reporter)
    import_stack(job, reporter)
    report = DsReport(job, reporter)
    try:
        # Only now, so that a broken stack's own import error comes first.
        from .. import module_loop
        from ..checks import run_checks
        from ..workload import Workload

        reporter.publish(doing="loading the workload")
        workload = Workload(job.module, job.dtype, job.builtin)
        reporter.publish(phase="init", doing="starting the process group")
        start_distributed()
        run_checks(module_loop.train(job, reporter, workload))
    finally:
        report.wait()
