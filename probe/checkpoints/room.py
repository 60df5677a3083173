"""Whether this machine has the disk and the memory for a check."""

from __future__ import annotations

import contextlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from zeromatrix.protocol.blame import OUT_OF_MEMORY

from ..base.wording import size
from ..engines.layout import Layout, Master
from ..tensors.ranks import MIN, count, over_ranks

# For what the sizes below leave out, such as a file's own structure.
HEADROOM = 1.2
# For versions 2 and 1 of control groups: their folder, the file with the limit, and the name of what is held.
CGROUPS = {
    "": ("/sys/fs/cgroup", "memory.max", "anon"),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
}


class Sizes(NamedTuple):
    """The bytes of a checkpoint's parts, for all ranks together."""

    module: float
    optimizer: float
    # The model in fp32.
    exported: float


def sizes(layout: Layout) -> Sizes:
    (optimizer,) = over_ranks(sum(map(_share_of, layout.masters)))
    module = sum(weight.size * weight.parameter.element_size() for weight in layout.weights)
    stages = count(layout.mesh.pipeline)  # taken to be as large as this one
    return Sizes(stages * module, optimizer, stages * 4 * sum(weight.size for weight in layout.weights))


def _share_of(master: Master) -> float:
    """In bytes. What several ranks hold alike, as under DDP, is written once."""
    tensors = filter(torch.is_tensor, (master.values, *master.state.values()))
    weight = master.pieces[0].weight
    copies = count(weight.replicas) // count(weight.partitioned_over)
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors) / max(copies, 1)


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
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in CGROUPS:
                free = min([free, *_left_in(Path(path.lstrip("/")), *CGROUPS[controllers])])
    return free


def _left_in(own: Path, root: str, limit_file: str, held: str) -> Iterator[int]:
    for group in (Path(root, path) for path in (own, *own.parents)):
        with contextlib.suppress(OSError, ValueError):
            statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            yield int((group / limit_file).read_text()) - int(statistics.get(held, 0))
