"""Hands out devices and cores, so that cells that run at once never share one, across processes too."""

import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from zeromatrix.base import interrupts
from zeromatrix.base.errors import CouldNotTell, Unavailable
from zeromatrix.base.files import cache_folder
from zeromatrix.devices import occupancy, turns
from zeromatrix.devices.room import rank_cores
from zeromatrix.model.accelerators import ACCELERATORS
from zeromatrix.tasks.task import Task

# A driver frees the memory of a job that has ended within this time.
EMPTYING_SECONDS = 15


class Needs(NamedTuple):
    """What a task takes of each node."""

    accelerator: str
    devices: int
    cores: int
    # The task's name, for those that wait for it.
    who: str = ""

    @classmethod
    def of(cls, task: Task) -> "Needs":
        return cls(task.stack.accelerator.name, task.devices, task.ranks, str(task.key))


def usable_devices(needs: Needs, variables: Mapping[str, str], at_least: int = 0) -> list[str]:
    accelerator = ACCELERATORS[needs.accelerator]
    if not needs.devices:
        return []
    devices = accelerator.devices(variables)
    if len(devices) >= (at_least or needs.devices):
        return devices
    limits = [f"{name}={variables[name]}" for name in accelerator.visibility_names if name in variables]
    found = (
        f"{needs.devices} {accelerator.name} devices needed, {len(devices)} found"
        if devices
        else f"no {accelerator.name} device"
    )
    raise Unavailable(f"{found}: looked for {accelerator.looks_for}{''.join(f', within {limit}' for limit in limits)}")


@contextmanager
def lease(needs: Needs, devices: Sequence[str], progress: Callable[[str], None]) -> Iterator[list[str]]:
    # Slurm gives each job its own share of a node, and numbers each job's devices from 0.
    machine = f"{os.environ.get('SLURMD_NODENAME') or socket.gethostname()}-{os.environ.get('SLURM_JOB_ID', '')}"
    device_folder = Path(tempfile.gettempdir(), f"zeromatrix-devices-{os.getuid()}", machine, needs.accelerator)
    slots = rank_cores()  # a task that needs more runs alone
    with ExitStack() as held:
        mine = _take_devices(
            device_folder, needs, list(devices), held, lambda why: progress(f"waiting for a device, {why}")
        )
        turns.take(
            cache_folder() / "cores" / machine,
            slots,
            min(needs.cores, len(slots)),
            held,
            needs.who,
            lambda why: progress(f"waiting for a core, {why}"),
        )
        yield mine


def _take_devices(
    folder: Path, needs: Needs, devices: list[str], held: ExitStack, on_wait: Callable[[str], None]
) -> list[str]:
    """Shares a device with another job only where too few are free of one, and never takes one that is filled."""

    def in_use(among: list[str]) -> dict[str, float]:
        return occupancy.in_use(needs.accelerator, among, os.environ)

    deadline = time.monotonic() + EMPTYING_SECONDS
    while True:
        # What a cell of ours holds will be free again, so that is worth waiting for.
        others = {device: share for device, share in in_use(devices).items() if not turns.is_taken(folder, device)}
        fit = [device for device in devices if others.get(device, 0) < occupancy.FILLED]
        emptiest = sorted(fit, key=lambda device: others.get(device, 0))
        offered = emptiest[: max(needs.devices, len(devices) - len(others))]
        if len(offered) >= needs.devices:
            with ExitStack() as trying:
                mine = turns.take(folder, offered, needs.devices, trying, needs.who, on_wait)
                if max(in_use(mine).values(), default=0) < occupancy.FILLED:  # or a job has come while we waited
                    held.enter_context(trying.pop_all())
                    return mine
            deadline = time.monotonic() + EMPTYING_SECONDS
        elif time.monotonic() > deadline:
            filled = occupancy.described(needs.accelerator, {each: others[each] for each in others if each not in fit})
            raise CouldNotTell(f"{filled}, which leaves {len(fit)} of the {needs.devices} needed; run it again later")
        on_wait("held by a job outside zeromatrix")
        interrupts.pause(0.5)
