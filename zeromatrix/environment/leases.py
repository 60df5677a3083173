"""Hands out devices and cores, so that cells that run at once never share one, across processes too."""

import os
import socket
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from zeromatrix.base.errors import Unavailable
from zeromatrix.base.files import cache_folder
from zeromatrix.environment import turns
from zeromatrix.environment.variables import with_settings
from zeromatrix.tasks.task import Task

MEMORY_PER_RANK = 2 << 30


def require_any_device(task: Task) -> None:
    usable_devices(task, with_settings(os.environ, task.env), needed=1)


def usable_devices(task: Task, variables: Mapping[str, str], needed: int = 0) -> list[str]:
    accelerator = task.stack.accelerator
    if not task.devices:
        return []
    devices = accelerator.devices(variables)
    if len(devices) >= (needed or task.devices):
        return devices
    limits = [f"{name}={variables[name]}" for names in accelerator.visibility for name in names if name in variables]
    found = (
        f"{task.devices} {accelerator.name} devices needed, {len(devices)} found"
        if devices
        else f"no {accelerator.name} device"
    )
    raise Unavailable(f"{found}: looked for {accelerator.looks_for}{''.join(f', within {limit}' for limit in limits)}")


@contextmanager
def lease(task: Task, devices: Sequence[str], progress: Callable[[str], None]) -> Iterator[list[str]]:
    # Slurm gives each job its own share, and numbers each job's devices from 0.
    machine = f"{socket.gethostname()}-{os.environ.get('SLURM_JOB_ID', '')}"
    device_folder = Path(
        tempfile.gettempdir(), f"zeromatrix-devices-{os.getuid()}", machine, task.stack.accelerator.name
    )
    cores = [str(core) for core in sorted(os.sched_getaffinity(0))]
    # As many ranks at once as there are cores and memory for; a task that needs more runs alone.
    slots = cores[: max(1, psutil.virtual_memory().total // MEMORY_PER_RANK)]
    with ExitStack() as held:
        mine = turns.take(device_folder, devices, task.devices, held, lambda: progress("waiting for a device"))
        turns.take(
            cache_folder() / "cores" / machine,
            slots,
            min(task.ranks, len(slots)),
            held,
            lambda: progress("waiting for a core"),
        )
        yield mine
