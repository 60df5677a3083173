"""Imports the stack under test, and proves that it runs where the cell says."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import importlib.util
import os
import resource
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from zeromatrix.protocol.jobs import Job, TrainingJob
from zeromatrix.protocol.state import DS_REPORT

from .base.imports import record_imports
from .base.patching import when_imported, wrap
from .base.reporter import Reporter
from .base.stops import StackFault, blaming_the_stack
from .on_cpu import allow_fp16_on_cpu, without_shared_memory_op

IPEX = "intel_extension_for_pytorch"


def import_stack(job: Job, reporter: Reporter) -> None:
    def load(module: str, label: str, column: str = "") -> Any:
        reporter.publish(phase="import", doing=f"importing {label}")
        with blaming_the_stack():
            loaded = importlib.import_module(module)
            facts = {column: str(loaded.__version__)} if column else {}
        reporter.publish(facts=facts)
        return loaded

    # Collecting while torch's modules load takes a third of the time and frees nothing.
    # It also invalidates Dynamo's guards, so the measurement collects only at fixed points.
    gc.disable()
    # DeepSpeed asks for each CPU optimizer and each op, and every answer takes a second.
    when_imported("cpuinfo", lambda module: setattr(module, "get_cpu_info", functools.cache(module.get_cpu_info)))
    torch = load("torch", "torch", "torch")
    # DeepSpeed leaves an installed IPEX unimported on CPU, which would test nothing of it.
    if importlib.util.find_spec(IPEX):
        load(IPEX, "IPEX", "ipex")
    for module in job.accelerator.imports:
        load(module, module)
    _require_devices(job, reporter, torch)
    load("deepspeed", "deepspeed", "deepspeed")


def node_count() -> int:
    return int(os.environ.get("CROSS_SIZE", "1"))


def _require_devices(job: Job, reporter: Reporter, torch: Any) -> None:
    wanted = job.accelerator
    if wanted.device_type == "cpu":
        return
    module = getattr(torch, wanted.device_type, None)
    with blaming_the_stack():
        count = module.device_count() if module and module.is_available() else 0
    reporter.publish(devices_seen=count)
    if count == 0:
        raise StackFault(
            f"torch {torch.__version__} sees no {wanted.name} device, "
            f"so the cell would be running on CPU instead of {wanted.name}",
            phase="init",
        )
    if count < (here := job.ranks // node_count()):
        raise StackFault(f"torch sees {count} {wanted.name} device(s) for {here} ranks", phase="init")
    if bool(getattr(torch.version, "hip", None)) != wanted.hip:
        raise StackFault(f"torch {torch.__version__} is not a {wanted.name} build", phase="init")


def start_distributed() -> None:
    import deepspeed

    without_shared_memory_op()
    with blaming_the_stack():
        deepspeed.init_distributed()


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


def prove_placement(job: TrainingJob, reporter: Reporter, engine: Any) -> None:
    import torch
    from deepspeed.accelerator import get_accelerator

    wanted = job.accelerator
    devices = sorted({parameter.device.type for parameter in engine.module.parameters()})
    reporter.publish(facts={"device": "+".join(devices)})
    checks: list[tuple[str, Any, list[Any]]] = [
        ("DeepSpeed's accelerator", get_accelerator()._name, [wanted.device_type]),
        ("the communication backend", str(torch.distributed.get_backend()), wanted.comm_backends),
        ("the world size", torch.distributed.get_world_size(), [job.ranks]),
        ("the ZeRO stage", int(engine.zero_optimization_stage()), [job.stage]),
        ("the engine's device", engine.device.type, [wanted.device_type]),
    ]
    checks += [("the parameters' device", device, [wanted.device_type]) for device in devices]
    _require(*checks)


def _require(*checks: tuple[str, Any, list[Any]]) -> None:
    for what, found, allowed in checks:
        if found not in allowed:
            raise StackFault(f"{what} is {found}, not {' or '.join(map(str, allowed))}")


def prove_group(job: Job, reporter: Reporter) -> None:
    """For a task that starts many engines: takes this rank's device, and proves it before the first."""
    import torch
    from deepspeed.accelerator import get_accelerator

    with blaming_the_stack():
        get_accelerator().set_device(int(os.environ["LOCAL_RANK"]))
    reporter.publish(facts={"device": torch.device(get_accelerator().current_device_name()).type})
    _require(
        ("DeepSpeed's accelerator", get_accelerator()._name, [job.accelerator.device_type]),
        ("the communication backend", str(torch.distributed.get_backend()), job.accelerator.comm_backends),
        ("the world size", torch.distributed.get_world_size(), [job.ranks]),
    )


def peak_memory_mb() -> int:
    from deepspeed.accelerator import get_accelerator

    if get_accelerator()._name == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    return int(get_accelerator().max_memory_allocated()) >> 20


@contextlib.contextmanager
def ready_to_train(job: TrainingJob, reporter: Reporter) -> Iterator[DsReport]:
    """Import what needs torch only inside, so that a broken stack's own import error comes first."""
    record_imports(reporter)
    announce_builds(reporter)
    import_stack(job, reporter)
    report = DsReport(job, reporter)
    try:
        without_shared_memory_op()
        allow_fp16_on_cpu(reporter)
        yield report
    finally:
        report.wait()


class DsReport:
    """Writes `ds_report` beside the job file; on CPU from a fork, while the cell trains."""

    def __init__(self, job: Job, reporter: Reporter) -> None:
        self._path = reporter.folder / DS_REPORT
        self._child = 0
        if reporter.rank != 0 or self._path.exists():  # as an earlier row of the same import wrote it
            return
        if job.accelerator.device_type != "cpu":  # device runtimes don't survive a fork
            self._write()
            return
        self._child = os.fork()
        if self._child == 0:
            try:
                self._write()
            finally:
                os._exit(0)

    def _write(self) -> None:
        partial = self._path.with_suffix(".tmp")
        with partial.open("w", encoding="utf-8") as file, contextlib.redirect_stdout(file):
            try:
                importlib.import_module("deepspeed.env_report").main()
            except Exception:
                traceback.print_exc(file=sys.stdout)
        partial.replace(self._path)

    def wait(self) -> None:
        if self._child:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._child, 0)
