"""The one way to start a program that may run long, hang or leave children."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple, TypeVar

from zeromatrix.base import interrupts
from zeromatrix.base.errors import CouldNotTell
from zeromatrix.base.log import Log

GUARD = Path(__file__).with_name("guard.py")
CHUNK = 1 << 16
P = TypeVar("P", bound="Process")


class Overdue(CouldNotTell):
    """A program took too long, and was ended."""


class LastWill(NamedTuple):
    """A command that cleans up after a program, if zeromatrix is killed while that runs."""

    command: list[str]
    folder: str


class Reader:
    """Reads a program's pipe to its end, into `output` and, with `prefix` before each line, into `log`."""

    def __init__(self, pipe: IO[bytes], log: Log, prefix: str) -> None:
        self.output = Log()
        self._log, self._prefix = log, prefix
        self._thread = threading.Thread(target=self._read, args=[pipe], daemon=True)
        self._thread.start()

    def _read(self, pipe: IO[bytes]) -> None:
        pending = b""
        with pipe:
            while chunk := pipe.read(CHUNK):
                # Whole lines only, so that ranks don't interleave and no password is cut in two.
                lines, _, pending = (pending + chunk).rpartition(b"\n")
                if len(pending) > CHUNK:
                    lines, pending = lines + b"\n" + pending, b""
                self._keep(lines)
        self._keep(pending)

    def _keep(self, lines: bytes) -> None:
        if lines:
            text = lines.decode(errors="replace")
            self.output.write(text)
            self._log.write(self._prefix + text.replace("\n", f"\n{self._prefix}"))

    def drain(self) -> None:
        """After the exit, waits until `output` is whole."""
        self._thread.join(5)


class Process(Reader):
    """Leaving the `with` block ends the program and every descendant."""

    def __init__(
        self,
        command: Sequence[str | Path],
        variables: Mapping[str, str],
        log: Log,
        *,
        folder: Path | None = None,
        open_files: int | None = None,
        prefix: str = "",
        pass_fds: Sequence[int] = (),
    ) -> None:
        words = [str(word) for word in command]
        log.write(f"{prefix}$ {shlex.join(words)}")
        self._guard = subprocess.Popen(
            [sys.executable, "-S", GUARD],  # without `site`, which takes longer than many a command
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,
            pass_fds=pass_fds,
        )
        assert self._guard.stdout is not None
        super().__init__(self._guard.stdout, log, prefix)
        job = {
            "command": words,
            "variables": dict(variables),
            "folder": folder and str(folder),
            "open_files": open_files,
            "pass_fds": list(pass_fds),
        }
        self._send(json.dumps(job))

    def _send(self, line: str) -> None:
        assert self._guard.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._guard.stdin.write(f"{line}\n".encode())

    @property
    def pid(self) -> int:
        """The ancestor of all that the program starts."""
        return self._guard.pid

    def poll(self) -> int | None:
        """The exit code, negative for a signal; None while it runs."""
        return self._guard.poll()

    def send_signal(self, number: signal.Signals) -> None:
        self._send(str(int(number)))

    def leave(self, will: LastWill | None) -> None:
        """It replaces the one before."""
        self._send(json.dumps(will))

    def __enter__(self: P) -> P:
        return self

    def __exit__(self, *_: object) -> None:
        assert self._guard.stdin is not None
        if not self._guard.stdin.closed:
            self.leave(None)
        self._guard.stdin.close()
        # A process stuck in a driver can't be killed; its guard stays and keeps trying.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._guard.wait(30)
        self.drain()


def run(
    command: Sequence[str | Path],
    variables: Mapping[str, str],
    log: Log,
    *,
    folder: Path | None = None,
    timeout: float = 7200,
    watch: Callable[[int], None] = lambda pid: None,
) -> tuple[int, str]:
    """Runs to the end; gives the exit code and the unmasked output. `watch` is called each second, and may raise."""
    started = watched = time.monotonic()
    with Process(command, variables, log, folder=folder) as process:
        while (code := process.poll()) is None:
            if (now := time.monotonic()) > started + timeout:
                raise Overdue(f"{Path(command[0]).name} did not finish in {timeout:g} s")
            if now > watched + 1:
                watched = now
                watch(process.pid)
            interrupts.pause(0.01)
    return code, process.output.unmasked()


def die_with(parent: int) -> None:
    """Kills this process, and the process group that it leads, once `parent` is no longer its parent."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        (os.killpg if os.getpgrp() == os.getpid() else os.kill)(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def last_line(output: str) -> str:
    return next((line.strip() for line in reversed(output.splitlines()) if line.strip()), "")
