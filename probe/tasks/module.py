"""Trains a module workload under ZeRO and torch.compile, then runs its checks."""

from __future__ import annotations

import os
from typing import Any

from zeromatrix.protocol.jobs import ModuleJob

from .. import adaptations, changes, engines, frameworks
from ..base.patching import Patches, when_imported
from ..base.reporter import Reporter
from ..launching.descendants import guard_descendants
from ..sandbox.entry import sandboxed
from ..stack.importing import ready_to_train
from ..stack.placement import start_distributed

HEADERS_VARIABLE = "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS"


def run(job: ModuleJob, reporter: Reporter) -> None:
    with ready_to_train(job, reporter), sandboxed(job.sandbox, reporter, runs_users_code=not job.builtin) as guards:
        from ..checks._subject import Finished
        from ..modules.workload import LoadedWorkload
        from ..trace.recorder import Recorder
        from ..training import module_loop
        from ..training.checking import run_checks
        from ..training.observing import observe

        frameworks.guard(guards)
        if job.builtin:
            when_imported("torch._inductor.config", _without_precompiled_headers)
        else:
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


def _without_precompiled_headers(options: Any) -> None:
    """Each process would take seconds to look the header up, which a workload of few kernels doesn't repay."""
    if hasattr(options, "cpp_cache_precompile_headers") and HEADERS_VARIABLE not in os.environ:
        options.cpp_cache_precompile_headers = False
