"""Runs the user's own training script, unedited, under the audit."""

from __future__ import annotations

import os
from pathlib import Path

from zeromatrix.protocol.jobs import ScriptJob
from zeromatrix.protocol.state import COMMAND_NOTE

from .. import adaptations, frameworks
from ..base import rank_variables
from ..base.reporter import Reporter
from ..base.stops import Stop
from ..handover.copier import Copier
from ..launching import descendants
from ..sandbox.entry import sandboxed
from ..stack.importing import ready_to_train
from ..stack.rendezvous import wait_for_rank_0


def run(job: ScriptJob, reporter: Reporter) -> None:
    os.environ.update(job.variables)
    keeps_saves = job.own_saves and job.saves_for_restart and reporter.rank == 0
    copier = Copier(job.own_saves, Path(job.restart_in)) if keeps_saves else None
    with ready_to_train(job, reporter) as report, sandboxed(job.sandbox, reporter) as guards:
        from ..scripts.watch import ScriptWatch

        os.chdir(job.folder)  # the command may have made it, and then it is only in the sandbox
        if job.remarks:
            reporter.note(COMMAND_NOTE, "; ".join(job.remarks))
        wait_for_rank_0(reporter)
        frameworks.guard(guards)
        frameworks.prepare_for_script(guards, reporter, job)
        watch = ScriptWatch(job, reporter, guards, report, copier)
        descendants.guard_descendants(reporter)
        descendants.follow_from_a_rank(job, reporter, guards)  # last, so that it sees what the script itself passes
        adaptations.callers.count_as_the_script(job.command)
        adaptations.apply(job, reporter)
        if job.adapting.alone or job.is_parent_first:
            rank_variables.hide()
        try:
            watch.run()
        except Stop as stop:
            adaptations.note_obstacles(stop, job.command, reporter)
            raise
