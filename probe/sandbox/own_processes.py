"""Which processes belong to the run."""

from __future__ import annotations

import os
import socket
from pathlib import Path


def proc_fields(process: int, file: str) -> dict[str, str]:
    """The `name: value` lines of one of its files in /proc; none if it has ended."""
    try:
        text = os.fsdecode(Path(f"/proc/{process}/{file}").read_bytes())
    except (FileNotFoundError, ProcessLookupError):
        return {}
    lines = (line.partition(":") for line in text.splitlines())
    return {name: value.strip() for name, _, value in lines}


def node_folder(job_folder: Path) -> Path:
    """Where this node's tracers say what they have. Containers on one host may share its name but not its network."""
    folder = job_folder / "nodes" / f"{socket.gethostname()}-{os.stat('/proc/self/ns/net').st_ino}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


class OwnProcesses:
    """Make it in the tracer. A process is the run's if one of the job's tracers follows it or an ancestor."""

    def __init__(self, job_folder: Path) -> None:
        self._node = node_folder(job_folder)
        (self._node / f"tracer {os.getpid()}").touch()

    def has(self, process: int) -> bool:
        while status := proc_fields(process, "status"):
            if (self._node / f"tracer {status['TracerPid']}").exists():
                return True
            process = int(status["PPid"])
        return False

    @staticmethod
    def is_traced_here(process: int) -> bool:
        return proc_fields(process, "status").get("TracerPid") == str(os.getpid())
