"""The task of a cell: import the stack, measure the workload, check its numerics."""

from __future__ import annotations

from .job import Job
from .stack import DsReport, import_stack, start_distributed


def run(job: Job) -> None:
    import_stack(job)
    report = DsReport(job)
    try:
        # Only now, so that a broken stack's own import error comes first.
        from . import measure, numerics
        from .workload import Workload

        job.publish(doing="loading the workload")
        workload = Workload(job["module"], job["dtype"], job["builtin"])
        job.publish(phase="init", doing="starting the process group")
        start_distributed()
        measure.run(job, workload)
        if job["numerics"]:
            numerics.run(job, workload)
    finally:
        report.wait()
