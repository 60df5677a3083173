"""Runs the user's own training script, unedited, under the audit."""

from __future__ import annotations

import os
from pathlib import Path

from zeromatrix.protocol.jobs import ScriptJob

from ..base.reporter import Reporter
from ..stack.importing import ready_to_train


def run(job: ScriptJob, reporter: Reporter) -> None:
    os.environ.update(job.variables)
    with ready_to_train(job, reporter) as report:
        from ..scripts import cpu
        from ..scripts.guards import Guards
        from ..scripts.watch import ScriptWatch

        guards = Guards(Path(job.scratch), job.leave_in)
        guards.install()
        if job.accelerator.device_type == "cpu":
            cpu.lift_refusals(reporter)
        ScriptWatch(job, reporter, guards, report).run()
