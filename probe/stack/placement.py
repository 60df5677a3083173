"""Proves that the stack runs on the device and the ranks that the cell says."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from zeromatrix.protocol.jobs import Job, TrainingJob

from .. import device, engines
from ..base.reporter import Reporter
from ..base.stops import StackFault, blaming_the_stack

if TYPE_CHECKING:
    from ..engines.protocol import Engine


def node_count() -> int:
    return int(os.environ.get("CROSS_SIZE", "1"))


def require_devices(job: Job, reporter: Reporter, torch: Any) -> None:
    wanted = job.accelerator
    if wanted.device_type == "cpu":
        return
    with blaming_the_stack():
        count = device.count()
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
    with blaming_the_stack():
        engines.adapter().start_ranks()


def prove_placement(job: TrainingJob, reporter: Reporter, engine: Engine) -> None:
    wanted = [job.accelerator.device_type]
    devices = sorted({parameter.device.type for parameter in engine.module.parameters()})
    reporter.publish(facts={"device": "+".join(devices)})
    _require_group(job)
    _require("the ZeRO stage", engine.stage, [job.stage])
    _require("the engine's device", engine.device.type, wanted)
    for found in devices:
        _require("the parameters' device", found, wanted)


def prove_group(job: Job, reporter: Reporter) -> None:
    """For a task that starts many engines: takes this rank's device, and proves it before the first."""
    with blaming_the_stack():
        device.set_current(int(os.environ["LOCAL_RANK"]))
    reporter.publish(facts={"device": device.current().type})
    _require_group(job)


def _require_group(job: Job) -> None:
    from torch import distributed

    adapter = engines.adapter()
    _require(f"{adapter.label}'s accelerator", adapter.device_type(), [job.accelerator.device_type])
    _require("the communication backend", str(distributed.get_backend()), job.accelerator.comm_backends)
    _require("the world size", distributed.get_world_size(), [job.ranks])


def _require(what: str, found: Any, allowed: list[Any]) -> None:
    if found not in allowed:
        raise StackFault(f"{what} is {found}, not {' or '.join(map(str, allowed))}")
