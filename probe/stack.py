"""Imports the stack under test, and proves that it runs where the cell says."""

from __future__ import annotations

import contextlib
import gc
import importlib
import importlib.util
import os
import sys
import traceback
from typing import Any

from .job import Job
from .stops import StackFault

IPEX = "intel_extension_for_pytorch"


def import_stack(job: Job) -> None:
    # Collecting while torch's modules load takes a third of the time and frees nothing.
    # It also invalidates Dynamo's guards, so the measurement collects only at fixed points.
    gc.disable()
    job.publish(phase="import", doing="importing torch")
    import torch

    job.measured(torch=str(torch.__version__))
    # DeepSpeed leaves an installed IPEX unimported on CPU, which would test nothing of it.
    if importlib.util.find_spec(IPEX):
        job.publish(doing="importing IPEX")
        job.measured(ipex=importlib.import_module(IPEX).__version__)
    for module in job["accelerator"]["imports"]:
        job.publish(doing=f"importing {module}")
        importlib.import_module(module)
    _require_devices(job, torch)
    job.publish(doing="importing deepspeed")
    import deepspeed

    job.measured(deepspeed=deepspeed.__version__)


def _require_devices(job: Job, torch: Any) -> None:
    wanted = job["accelerator"]
    if wanted["device_type"] == "cpu":
        return
    module = getattr(torch, wanted["device_type"], None)
    count = module.device_count() if module and module.is_available() else 0
    job.publish(devices_seen=count)
    if count == 0:
        raise StackFault(
            f"torch {torch.__version__} sees no {wanted['name']} device, "
            f"so the cell would be running on CPU instead of {wanted['name']}",
            phase="init",
        )
    if count < job["ranks"]:
        raise StackFault(f"torch sees {count} {wanted['name']} device(s) for {job['ranks']} ranks", phase="init")
    if bool(getattr(torch.version, "hip", None)) != wanted["hip"]:
        raise StackFault(f"torch {torch.__version__} is not a {wanted['name']} build", phase="init")


def start_distributed() -> None:
    import deepspeed

    # On CPU this op takes a minute to build and leaves 66 MiB in /dev/shm; gloo does without it.
    # Newer releases fill the table on first use, by running compilers: lend them one for the start.
    lent = "__compatible_ops__" not in vars(deepspeed.ops)
    vars(deepspeed.ops).setdefault("__compatible_ops__", {})["deepspeed_shm_comm"] = False
    deepspeed.init_distributed()
    if lent:
        del deepspeed.ops.__compatible_ops__


def prove_placement(job: Job, engine: Any) -> None:
    import torch
    from deepspeed.accelerator import get_accelerator

    wanted = job["accelerator"]
    devices = sorted({parameter.device.type for parameter in engine.module.parameters()})
    job.measured(device="+".join(devices))
    checks = [
        ("DeepSpeed's accelerator", get_accelerator()._name, [wanted["deepspeed_name"]]),
        ("the communication backend", str(torch.distributed.get_backend()), wanted["comm_backends"]),
        ("the world size", torch.distributed.get_world_size(), [job["ranks"]]),
        ("the ZeRO stage", int(engine.zero_optimization_stage()), [job["stage"]]),
        ("the engine's device", engine.device.type, [wanted["device_type"]]),
    ]
    checks += [("the parameters' device", device, [wanted["device_type"]]) for device in devices]
    for what, found, allowed in checks:
        if found not in allowed:
            raise StackFault(f"{what} is {found}, not {' or '.join(map(str, allowed))}")


class DsReport:
    """Writes `ds_report` beside the job file; on CPU from a fork, while the cell trains."""

    def __init__(self, job: Job) -> None:
        self._path = job.folder / "ds_report.txt"
        self._child = 0
        if job.rank != 0:
            return
        if job["accelerator"]["device_type"] != "cpu":  # device runtimes don't survive a fork
            self._write()
            return
        self._child = os.fork()
        if self._child == 0:
            try:
                self._write()
            finally:
                os._exit(0)

    def _write(self) -> None:
        with self._path.open("w", encoding="utf-8") as file, contextlib.redirect_stdout(file):
            try:
                importlib.import_module("deepspeed.env_report").main()
            except Exception:
                traceback.print_exc(file=sys.stdout)

    def wait(self) -> None:
        if self._child:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._child, 0)
