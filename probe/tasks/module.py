"""Trains a module workload under ZeRO and torch.compile, then runs its checks."""

from __future__ import annotations

from zeromatrix.protocol.jobs import ModuleJob

from ..base.reporter import Reporter
from ..stack import ready_to_train, start_distributed


def run(job: ModuleJob, reporter: Reporter) -> None:
    with ready_to_train(job, reporter):
        from .. import module_loop
        from ..audit.observer import Observer
        from ..checks import run_checks
        from ..training import Finished
        from ..workload import Workload

        reporter.publish(doing="loading the workload")
        observer = Observer(reporter, job)  # first, as the workload may wrap DeepSpeed too
        workload = Workload(job.module, job.dtype, job.builtin, job.stage)
        reporter.publish(phase="init", doing="starting the process group")
        start_distributed()
        module_loop.train(job, reporter, workload, observer)
        run_checks(Finished(job, reporter, workload, []), observer)
