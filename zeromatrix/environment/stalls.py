"""How long a download may stay silent, and running a program that downloads."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

from zeromatrix.base import process
from zeromatrix.base.errors import CouldNotTell
from zeromatrix.base.log import Log
from zeromatrix.environment import pip_config

SILENT_SECONDS = 60
LONGEST_SECONDS = 7200


def limit(variables: Mapping[str, str] = os.environ) -> int:
    """The seconds for which a server may send nothing."""
    written = variables.get("UV_HTTP_TIMEOUT") or pip_config.settings().get("timeout") or str(SILENT_SECONDS)
    try:
        return max(1, int(float(written)))
    except (ValueError, OverflowError):
        raise CouldNotTell(f"UV_HTTP_TIMEOUT or pip's timeout is {written!r}, not a number of seconds") from None


def run(
    command: Sequence[str | Path],
    variables: Mapping[str, str],
    log: Log,
    source: Callable[[], str],
    folder: Path | None = None,
    timeout: float = LONGEST_SECONDS,
) -> tuple[int, str]:
    """Runs uv or git. `source` names the addresses that it downloads from."""
    seconds = limit(variables)
    limits = {"GIT_HTTP_LOW_SPEED_LIMIT": "1", "GIT_HTTP_LOW_SPEED_TIME": str(seconds)}
    variables = {**limits, **variables, "UV_HTTP_TIMEOUT": str(seconds)}
    try:
        return process.run(command, variables, log, folder=folder, timeout=timeout, watch=_GitWatch(2 * seconds))
    except process.Overdue as error:
        raise CouldNotTell(f"the download from {source()} stalled: {error}") from error


class _GitWatch:
    """Over ssh and its own protocol, git has no limit of its own and would wait for ever."""

    def __init__(self, seconds: int) -> None:
        self._seconds, self._since = seconds, time.monotonic()
        self._work: dict[int, object] = {}

    def __call__(self, pid: int) -> None:
        work: dict[int, object] = {}
        with contextlib.suppress(psutil.Error):
            for git in psutil.Process(pid).children(recursive=True):
                if git.name() == "git":
                    for each in (git, *git.children(recursive=True)):
                        work[each.pid] = each.cpu_times(), hasattr(each, "io_counters") and each.io_counters()
        if not work or work != self._work:
            self._work, self._since = work, time.monotonic()
        elif time.monotonic() - self._since > self._seconds:
            raise process.Overdue(f"git got nothing for {self._seconds} s")
