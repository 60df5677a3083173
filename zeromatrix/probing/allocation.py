"""The Slurm allocation that this process is in, if any: one of `run --slurm`, or one that the user holds."""

import os
import re
import subprocess
from dataclasses import dataclass

from zeromatrix.base.errors import CouldNotTell, Unavailable
from zeromatrix.base.process import last_line
from zeromatrix.base.text import counted


@dataclass(frozen=True)
class Allocation:
    job: str
    # This process's own node first, if it runs on one of them.
    nodes: list[str]


def to_use(nodes: int) -> Allocation | None:
    """The nodes for a task, or None to run right here. salloc's shell is often on a login node, so not there."""
    job, listed, own = (os.environ.get(name) for name in ("SLURM_JOB_ID", "SLURM_JOB_NODELIST", "SLURMD_NODENAME"))
    if nodes == 1 and (own or not (job and listed)):
        return None
    if not (job and listed):
        raise Unavailable(f"it needs {nodes} nodes: use `zeromatrix run --slurm`, or run it inside an allocation")
    names = sorted(_scontrol("hostnames", listed).split(), key=lambda name: name != own)
    if len(names) < nodes:
        raise Unavailable(f"it needs {nodes} nodes, and the allocation {job} has {counted(len(names), 'node')}")
    return Allocation(job, names[:nodes])


def address_of(node: str) -> str:
    """A node's name in Slurm need not be one that resolves."""
    found = re.search(r"\bNodeAddr=(\S+)", _scontrol("node", node))
    return found[1] if found else node


def _scontrol(*what: str) -> str:
    try:
        done = subprocess.run(
            ["scontrol", "show", *what], stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CouldNotTell(f"this is a Slurm allocation, but scontrol could not run: {error}") from error
    if done.returncode:
        raise CouldNotTell(f"scontrol show {' '.join(what)}: {last_line(done.stderr or done.stdout)}")
    return done.stdout
