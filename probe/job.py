"""Reads a job file, runs its task, and tells the orchestrator how it went through one state file."""

from __future__ import annotations

import contextlib
import errno
import faulthandler
import importlib
import json
import os
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import Any

from .stops import Stop, describe

MACHINE_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EADDRINUSE}


class Job:
    def __init__(self, path: str) -> None:
        self.folder = Path(path).parent
        self.settings: dict[str, Any] = json.loads(Path(path).read_text(encoding="utf-8"))
        self.rank = int(os.environ.get("RANK", "0"))
        self.state: dict[str, Any] = {"figures": {}}

    def __getitem__(self, key: str) -> Any:
        return self.settings[key]

    def publish(self, **changes: Any) -> None:
        """Written at every change, so that a crash or a hang still says where it was."""
        self.state.update(changes, beat=self.state.get("beat", 0) + 1)
        scratch = self.folder / f"rank{self.rank}.tmp"
        scratch.write_text(json.dumps(self.state), encoding="utf-8")
        scratch.replace(self.folder / f"rank{self.rank}.json")

    def measured(self, **figures: Any) -> None:
        self.publish(figures={**self.state["figures"], **figures})


def main(path: str) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # sent at a timeout, so that the log shows the hang
    job = Job(path)
    job.publish(phase="import", doing="starting")
    try:
        importlib.import_module(f"{__package__}.{job['task']}").run(job)
        job.publish(status="passed")
    except Stop as stop:
        traceback.print_exc()
        phase = stop.phase or job.state["phase"]
        job.publish(status=stop.status, error=str(stop), phase=phase, ended=time.time())
    except BaseException as error:  # SystemExit too: libraries call exit()
        traceback.print_exc()
        machine = isinstance(error, OSError) and error.errno in MACHINE_ERRNOS
        job.publish(status="error" if machine else "failed", error=describe(error), ended=time.time())
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    # The result is on disk; interpreter teardown is slow, and can hang in a process group.
    os._exit(0)
