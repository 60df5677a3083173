"""What this machine has room for: the ranks of a command whose launcher names a number, and memory."""

import os
from collections.abc import Mapping
from pathlib import Path

import psutil

from zeromatrix.devices import occupancy
from zeromatrix.model.accelerators import Accelerator

MEMORY_PER_RANK = 2 << 30
CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def rank_cores() -> list[str]:
    """A core for each rank that there is memory for."""
    cores = [str(core) for core in sorted(os.sched_getaffinity(0))]
    return cores[: max(1, psutil.virtual_memory().total // MEMORY_PER_RANK)]


def room(accelerator: Accelerator, variables: Mapping[str, str]) -> int:
    """A device that another job has filled doesn't count."""
    if not accelerator.find:
        return len(rank_cores())
    devices = accelerator.devices(variables)
    shares = occupancy.in_use(accelerator.name, devices, os.environ)
    return sum(shares.get(device, 0) < occupancy.FILLED for device in devices) or len(devices)


def fitted(asked: int, most: int) -> int:
    """A divisor lets the accumulation keep the global batch, but isn't worth going without a second rank."""
    most = min(asked, most)
    return next((count for count in range(most, 1, -1) if asked % count == 0), most)


def free_memory() -> int:
    """In bytes. A container may have less than its machine."""
    limits = [file.read_text("ascii").strip() for file in map(Path, CGROUP_LIMITS) if file.is_file()]
    return min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit.isdigit())])
