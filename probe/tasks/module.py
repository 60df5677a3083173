"""Trains a module workload under ZeRO and torch.compile, then runs its checks."""

from __future__ import annotations

from ..imports import record_imports
from ..protocol import ModuleJob
from ..reporter import Reporter
from ..stack import DsReport, allow_fp16_on_cpu, announce_builds, import_stack, start_distributed


def run(job: ModuleJob, reporter: Reporter) -> None:
    record_imports(reporter)
    announce_builds(reporter)
    import_stack(job, reporter)
    report = DsReport(job, reporter)
    allow_fp16_on_cpu(reporter)
    try:
        # Only now, so that a broken stack's own import error comes first.
        from .. import module_loop
        from ..audit.observer import Observer
        from ..checks import run_checks
        from ..training import Finished
        from ..workload import Workload

        reporter.publish(doing="loading the workload")
        observer = Observer(reporter, job.checks)  # first, as the workload may wrap DeepSpeed too
        workload = Workload(job.module, job.dtype, job.builtin, job.stage)
        reporter.publish(phase="init", doing="starting the process group")
        start_distributed()
        module_loop.train(job, reporter, workload, observer)
        run_checks(Finished(job, reporter, workload, []), observer)
    finally:
        report.wait()
