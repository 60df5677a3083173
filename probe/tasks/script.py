"""Runs the user's own training script, unedited, under the audit."""

from __future__ import annotations

import os
from pathlib import Path

from ..imports import record_imports
from ..protocol import ScriptJob
from ..reporter import Reporter
from ..stack import DsReport, allow_fp16_on_cpu, announce_builds, import_stack, without_shared_memory_op


def run(job: ScriptJob, reporter: Reporter) -> None:
    os.environ.update(job.variables)
    record_imports(reporter)
    announce_builds(reporter)
    import_stack(job, reporter)
    report = DsReport(job, reporter)
    allow_fp16_on_cpu(reporter)
    try:
        # Only now, so that a broken stack's own import error comes first.
        from ..scripts import cpu
        from ..scripts.guards import Guards
        from ..scripts.watch import ScriptWatch

        without_shared_memory_op()
        guards = Guards(Path(job.scratch))
        guards.install()
        if job.accelerator.device_type == "cpu":
            cpu.lift_refusals(reporter)
        ScriptWatch(job, reporter, guards, report).run()
    finally:
        report.wait()
