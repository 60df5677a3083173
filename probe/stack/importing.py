"""Imports the stack under test."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import importlib.util
import os
from collections.abc import Iterator
from typing import Any, Callable

from zeromatrix.protocol.jobs import Job, ModuleJob, ScriptJob, TrainingJob
from zeromatrix.protocol.stages import DDP

from .. import device, engines
from ..base.imports import record_imports
from ..base.patching import when_imported, wrap
from ..base.reporter import Reporter
from ..base.stops import blaming_the_stack
from ..compiling import headers
from .placement import require_devices
from .report import DsReport

IPEX = "intel_extension_for_pytorch"


def import_stack(job: Job, reporter: Reporter) -> None:
    def load(label: str, importing: Callable[[], Any], column: str = "") -> Any:
        reporter.publish(phase="import", doing=f"importing {label}")
        with blaming_the_stack():
            loaded = importing()
            facts = {column: str(loaded.__version__)} if column else {}
        reporter.publish(facts=facts)
        return loaded

    def by_name(module: str) -> Callable[[], Any]:
        return functools.partial(importlib.import_module, module)

    device.select(job.accelerator.device_type)
    if device.is_cpu():
        _schedule_as_a_batch_job()
    # Collecting while torch's modules load takes a third of the time and frees nothing.
    # It also invalidates Dynamo's guards, so the measurement collects only at fixed points.
    gc.disable()
    # DeepSpeed asks for each CPU optimizer and each op, and every answer takes a second.
    when_imported("cpuinfo", lambda module: setattr(module, "get_cpu_info", functools.cache(module.get_cpu_info)))
    torch = load("torch", by_name("torch"), "torch")
    # DeepSpeed leaves an installed IPEX unimported on CPU, which would test nothing of it.
    if importlib.util.find_spec(IPEX):
        load("IPEX", by_name(IPEX), "ipex")
    for module in job.accelerator.imports:
        load(module, by_name(module))
    if job.accelerator.hidden:
        device.hide(job.accelerator.hidden)
    require_devices(job, reporter, torch)
    engines.select("deepspeed" if job.uses_deepspeed else "torch")
    adapter = engines.adapter()
    if isinstance(job, ScriptJob) and not job.sets_stage and not importlib.util.find_spec(adapter.column):
        reporter.publish(other_stage=DDP)  # the stage was a guess
    load(adapter.column, adapter.import_library, adapter.column)


def _schedule_as_a_batch_job() -> None:
    """Otherwise gloo's listening thread displaces the thread whose lock it then spins on, at each collective."""
    with contextlib.suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def announce_builds(reporter: Reporter) -> None:
    """A JIT build can take minutes, which are not the stack's."""

    def building(build: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        doing = reporter.state.doing
        reporter.publish(building=name, doing=f"building {name}")
        try:
            return build(name, *args, **kwargs)
        finally:
            reporter.publish(building="", doing=doing)

    when_imported("torch.utils.cpp_extension", lambda module: wrap(module, "_jit_compile", building))


@contextlib.contextmanager
def ready_to_train(job: TrainingJob, reporter: Reporter) -> Iterator[DsReport]:
    """Import what needs torch only inside, so that a broken stack's own import error comes first."""
    record_imports(reporter)
    announce_builds(reporter)
    import_stack(job, reporter)
    headers.precompile_only_for_new_kernels(has_few_kernels=isinstance(job, ModuleJob) and bool(job.builtin))
    report = DsReport(job, reporter)
    try:
        engines.adapter().prepare(job.ranks, reporter.remark)
        yield report
    finally:
        report.wait()
