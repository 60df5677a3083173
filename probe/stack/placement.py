"""Proves that the stack runs on the device and the ranks that the cell says."""

from __future__ import annotations

import os
import warnings
from typing import TYPE_CHECKING, Any

from zeromatrix.protocol.jobs import Device, Job, ScriptJob, TrainingJob
from zeromatrix.protocol.stages import FSDP2

from .. import device, engines
from ..base.reporter import Reporter
from ..base.stops import NotMeasured, StackFailed, blaming_the_stack, describe

if TYPE_CHECKING:
    from ..engines.protocol import Engine


def node_count() -> int:
    return int(os.environ.get("CROSS_SIZE", "1"))


def require_devices(job: Job, reporter: Reporter, torch: Any) -> None:
    wanted = job.accelerator
    if wanted.device_type == "cpu":
        return
    with blaming_the_stack(), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        count = device.count()
    reporter.publish(devices_seen=count)
    if count == 0 and _is_built_for(wanted, torch):
        sees = f"torch {torch.__version__} is a {wanted.name} build, and sees no {wanted.name} device"
        why = f"{sees}, which points to this machine's driver{_reason(torch, wanted, said)}"
        raise NotMeasured(why, phase="init", cause="no device")
    if count == 0:
        raise StackFailed(
            f"torch {torch.__version__} sees no {wanted.name} device, "
            f"so it would be running on CPU instead of {wanted.name}",
            phase="init",
            cause="no device",
        )
    if count < (here := job.ranks // node_count()):
        raise NotMeasured(f"torch sees {count} {wanted.name} device(s) for {here} ranks", phase="init")
    if bool(getattr(torch.version, "hip", None)) != wanted.hip:
        raise StackFailed(f"torch {torch.__version__} is not a {wanted.name} build", phase="init")


def _is_built_for(wanted: Device, torch: Any) -> bool:
    if wanted.imports:  # its bridge has been imported
        return True
    return bool(getattr(torch.version, "hip" if wanted.hip else wanted.device_type, None))


def _reason(torch: Any, wanted: Device, said: list[warnings.WarningMessage]) -> str:
    """torch warns only the first time that it looks for devices. After that, starting one raises the reason."""
    if said:
        return f": {' '.join(str(said[0].message).split())}"
    try:
        getattr(getattr(torch, wanted.device_type, None), "init", bool)()
    except Exception as error:
        return f": {describe(error)}"
    return ""


def start_distributed() -> None:
    with blaming_the_stack():
        engines.adapter().start_ranks()


def prove_placement(job: TrainingJob, reporter: Reporter, engine: Engine) -> None:
    wanted = [job.accelerator.device_type]
    devices = sorted({parameter.device.type for parameter in engine.module.parameters()})
    reporter.publish(facts={"device": "+".join(devices)})
    if engine.device.type == "cpu" and not device.is_cpu():
        raise StackFailed(f"the engine's device is cpu, not {wanted[0]}", cause="no device")
    _require_group(job, reporter)
    _require("the stage", engine.stage, [job.stage])
    _require("the engine's device", engine.device.type, wanted)
    for place in devices if job.stage != FSDP2 else ():  # which may keep its shards on the host
        _require("the parameters' device", place, wanted)


def prove_group(job: Job, reporter: Reporter) -> None:
    """For a task that starts many engines: takes this rank's device, and proves it before the first."""
    with blaming_the_stack():
        device.set_current(int(os.environ["LOCAL_RANK"]))
    reporter.publish(facts={"device": device.current().type})
    _require_group(job, reporter)


def _require_group(job: Job, reporter: Reporter) -> None:
    from torch import distributed

    if job.ranks == 1 and not (job.uses_deepspeed or distributed.is_initialized()):
        return
    adapter = engines.adapter()
    _require(f"{adapter.label}'s accelerator", adapter.device_type(), [job.accelerator.device_type])
    backend = _backend_for(job.accelerator.device_type)
    is_usual = backend in job.accelerator.comm_backends
    if isinstance(job, ScriptJob) and not is_usual:  # that is the script's own choice
        reporter.remark(f"the script's communication backend is {backend}")
    elif not is_usual:
        _require("the communication backend", backend, job.accelerator.comm_backends)
    _require("the world size", distributed.get_world_size(), [job.ranks])


def _backend_for(device_type: str) -> str:
    """A group may have a backend for each kind of device, and one that was given none has picked them itself."""
    from torch import distributed

    named = str(distributed.get_backend())
    if named != "undefined" and ":" not in named:
        return named
    entries = dict(entry.strip().split(":") for entry in str(distributed.get_backend_config()).split(","))
    return entries.get(device_type, f"missing for {device_type}")


def _require(what: str, actual: Any, allowed: list[Any]) -> None:
    if actual not in allowed:
        raise StackFailed(f"{what} is {actual}, not {' or '.join(map(str, allowed))}")
