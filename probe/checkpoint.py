"""The checkpoint that the `export` and `resume` checks share, and whether this machine has room for them."""

from __future__ import annotations

import contextlib
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import torch
from deepspeed.accelerator import get_accelerator

from .audit.layout import Layout
from .audit.ranks import MIN, over_ranks
from .base.stops import blaming_the_stack
from .base.wording import size

# For what the sizes below leave out, such as a file's own structure.
HEADROOM = 1.2


class Sizes(NamedTuple):
    """The bytes of a checkpoint's parts, for all ranks together."""

    module: float
    optimizer: float
    # The model in fp32.
    exported: float


def sizes(layout: Layout) -> Sizes:
    own = [tensor for master in layout.masters for tensor in (master.tensor, *master.state.values())]
    (optimizer,) = over_ranks(sum(each.numel() * each.element_size() for each in own if torch.is_tensor(each)))
    module = sum(weight.size * weight.parameter.element_size() for weight in layout.weights)
    return Sizes(module, optimizer, 4 * sum(weight.size for weight in layout.weights))


def lack_of_room(folder: Path, disk: float, host: float, device: float = 0) -> str:
    """What there isn't enough of, the same on every rank. `device` is what this rank needs."""
    needs = {"disk": (disk, shutil.disk_usage(folder).free), "host memory": (host, _free_host_memory())}
    accelerator = get_accelerator()
    if accelerator._name != "cpu":
        needs["device memory"] = (device, accelerator.total_memory() - accelerator.memory_allocated())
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


class Checkpoint:
    """Saved when it is first asked for. One that is `kept` is for the next stack too."""

    def __init__(self, engine: Any, folder: Path, kept: bool) -> None:
        self._engine, self.folder, self._kept = engine, folder, kept
        self.saved = False

    def why_not(self) -> str:
        writer = getattr(self._engine, "checkpoint_engine", None)
        decoupled = writer is not None and getattr(writer, "is_decoupled", bool)()
        return "this config writes checkpoints in the background" if decoupled else ""

    def save(self) -> str:
        if not self.saved:
            with blaming_the_stack():
                self._engine.save_checkpoint(str(self.folder))
            torch.distributed.barrier()
            self.saved = True
        return str(self.folder)

    def remove(self) -> None:
        if not self._kept:
            shutil.rmtree(self.folder, ignore_errors=True)
