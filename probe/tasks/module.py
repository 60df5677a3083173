"""Trains a module workload under ZeRO and torch.compile, then runs its checks."""

from __future__ import annotations

from zeromatrix.protocol.jobs import ModuleJob

from .. import adaptations, changes, engines, frameworks
from ..base.patching import Patches
from ..base.reporter import Reporter
from ..launching.descendants import guard_descendants
from ..sandbox.entry import sandboxed
from ..stack.importing import ready_to_train
from ..stack.placement import start_distributed


def run(job: ModuleJob, reporter: Reporter) -> None:
    with ready_to_train(job, reporter), sandboxed(job.sandbox, reporter, runs_users_code=not job.builtin) as guards:
        from ..checks._subject import Finished
        from ..modules.workload import LoadedWorkload
        from ..trace.recorder import Recorder
        from ..training import module_loop
        from ..training.checking import run_checks
        from ..training.observing import observe

        frameworks.guard(guards)
        if not job.builtin:
            guard_descendants(reporter)
        reporter.publish(doing="loading the workload")
        changes.apply(job.changes, Patches())
        adaptations.apply(job, reporter)
        recorder = Recorder(job, reporter.rank)
        observer = observe(job, reporter, recorder)  # first, as the workload may wrap DeepSpeed too
        workload = LoadedWorkload(engines.adapter(), job.module, job.dtype, job.builtin, job.stage)
        reporter.publish(phase="init", doing="starting the process group")
        start_distributed()
        module_loop.train(job, reporter, workload, observer, recorder)
        run_checks(Finished(job, reporter, workload, twins=[], origins=None), observer)
