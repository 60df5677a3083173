"""Tells the orchestrator how one rank is doing, through its state file."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import threading
import time
import traceback
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NoReturn

from zeromatrix.protocol.state import RankState, state_file

from .stops import as_stop


class Reporter:
    def __init__(self, folder: Path, rank: int | None = None, process: int | None = None) -> None:
        """A process that a rank has started names that rank, and its process."""
        self.folder = folder
        self.rank = int(os.environ.get("RANK", "0")) if rank is None else rank
        self.state = RankState()
        self._process = process or os.getpid()
        self._lock = threading.RLock()

    def publish(self, **changes: Any) -> None:
        """`changes` are fields of RankState; a mapping is added to the one that is there."""
        if os.getpid() != self._process:  # a forked worker, such as a data loader's
            return
        with self._lock:
            for name, value in changes.items():
                if isinstance(value, dict):
                    changes[name] = {**getattr(self.state, name), **value}
            self.state = replace(self.state, beat=self.state.beat + 1, **changes)
            scratch = self.folder / f"rank{self.rank}.tmp"
            scratch.write_text(json.dumps(asdict(self.state)), encoding="utf-8")
            scratch.replace(self.folder / state_file(self.rank))

    def remark(self, *remarks: str) -> None:
        self.publish(remarks=list(dict.fromkeys([*self.state.remarks, *remarks])))

    def note(self, topic: str, remark: str) -> None:
        """A remark that a verdict can also find by its topic."""
        self.remark(remark)
        self.publish(notes={topic: remark})

    def end(self, error: BaseException | None = None) -> NoReturn:
        try:
            if error is None:
                self.publish(status="passed")
            else:
                traceback.print_exception(type(error), error, error.__traceback__)
                stop = as_stop(error)
                phase = stop.phase or self.state.phase
                self.publish(status=stop.status, error=str(stop), cause=stop.cause, phase=phase, ended=time.time())
        except OSError as unwritable:
            print(unwritable, file=sys.stderr)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        # The result is on disk; interpreter teardown is slow, and can hang in a process group.
        os._exit(0)

    def abort(self, message: str) -> NoReturn:
        """Ends the rank as `error` at once. A process that descends from the rank may call it too."""
        file = self.folder / state_file(self.rank)
        try:
            print(f"zeromatrix: {message}", file=sys.__stderr__, flush=True)
            state = {**json.loads(file.read_bytes()), "status": "error", "error": message, "ended": time.time()}
            scratch = file.with_suffix(f".{os.getpid()}")
            scratch.write_text(json.dumps(state), encoding="utf-8")
            scratch.replace(file)
        finally:
            if os.getpid() != self._process:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._process, signal.SIGKILL)
            os._exit(0)

    def others_catch_up(self, ranks: int, seconds: float) -> bool:
        """Whether every rank ends as many checks as this one. By file: after a crash no collective is safe."""
        deadline = time.monotonic() + seconds
        while any(self._checks_ended(rank) < self.state.checks_ended for rank in range(ranks)):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        return True

    def _checks_ended(self, rank: int) -> int:
        return json.loads((self.folder / state_file(rank)).read_bytes())["checks_ended"]
