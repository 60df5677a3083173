"""Whether this machine has the disk and the memory for a check."""

from __future__ import annotations

import contextlib
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import torch

from zeromatrix.protocol.blame import OUT_OF_MEMORY

from ..base.wording import size
from ..engines.layout import Layout
from ..tensors.ranks import MIN, count, over_ranks

# For what the sizes below leave out, such as a file's own structure.
HEADROOM = 1.2


class Sizes(NamedTuple):
    """The bytes of a checkpoint's parts, for all ranks together."""

    module: float
    optimizer: float
    # The model in fp32.
    exported: float


def sizes(layout: Layout) -> Sizes:
    own = [tensor for master in layout.masters for tensor in (master.values, *master.state.values())]
    (optimizer,) = over_ranks(sum(each.numel() * each.element_size() for each in own if torch.is_tensor(each)))
    module = sum(weight.size * weight.parameter.element_size() for weight in layout.weights)
    stages = count(layout.mesh.pipeline)  # taken to be as large as this one
    return Sizes(stages * module, optimizer, stages * 4 * sum(weight.size for weight in layout.weights))


def ran_out_of_memory(error: str) -> str:
    """The reason to skip a check that ended in this error, if it is for want of memory."""
    return f"no room: {error}" if OUT_OF_MEMORY.search(error) else ""


def lack_of_room(folder: Path, disk: float, host: float) -> str:
    """What there isn't enough of, the same on every rank.

    The kernel kills a process that takes too much of the host. A device only raises, so there a check can simply try.
    """
    needs = {"disk": (disk, shutil.disk_usage(folder).free), "host memory": (host, _free_host_memory())}
    for what, (needed, free) in needs.items():
        least_free, least_left = over_ranks(free, free - needed * HEADROOM, operation=MIN)
        if least_left < 0:
            return f"no room: it needs {size(least_free - least_left)} of {what}, and {size(least_free)} is free"
    return ""


def _free_host_memory() -> int:
    found = re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
    free = int(found[1]) << 10 if found else 0
    # A container or a Slurm job has a limit of its own, on its control group or on one above.
    with contextlib.suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().strip().rpartition("::")[2].lstrip("/"))
        for group in (Path("/sys/fs/cgroup", each) for each in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):
                statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                free = min(free, int((group / "memory.max").read_text()) - int(statistics.get("anon", 0)))
    return free
