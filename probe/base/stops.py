"""The ways a task ends early, who is to blame, and the one line that says why."""

from __future__ import annotations

import contextlib
import errno
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from zeromatrix.protocol.blame import StopCause

from .own_files import is_the_probe
from .releases import changed_library, not_supported

MACHINE_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EADDRINUSE}

EXPLANATION = "Explanation: "
# Dynamo lists every tensor of a call that failed, and gives the cause only after them.
FAKE_ARGUMENTS = re.compile(r"\(\*\(.*\), \*\*\{.*\}\)")


class Stop(Exception):
    status: Literal["failed", "error"] = "error"

    def __init__(self, message: str, phase: str = "", cause: StopCause = "") -> None:
        super().__init__(message)
        self.phase = phase
        self.cause: StopCause = cause


class NotMeasured(Stop):
    """Something other than the stack kept the probe from measuring."""


class StackFailed(Stop):
    status = "failed"


@contextlib.contextmanager
def blaming_the_stack() -> Iterator[None]:
    """Stands around each call into the stack or the workload. An exception anywhere else is the probe's own."""
    try:
        yield
    except Stop:
        raise
    except BaseException as error:  # SystemExit too: libraries call exit()
        raise blamed(error) from error


def blamed(error: BaseException, place: str = "") -> Stop:
    """For an exception that has come out of the stack or the workload."""
    if library := changed_library(error):
        return NotMeasured(not_supported(library, describe(error)))
    return (NotMeasured if is_the_machine(error) else StackFailed)(f"{describe(error)}{place}")


def is_the_machine(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in MACHINE_ERRNOS)


def as_stop(error: BaseException) -> Stop:
    if isinstance(error, Stop):
        return error
    if is_the_machine(error) or changed_library(error):
        return blamed(error)
    probe_frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_the_probe(frame.filename)]
    where = f" at {Path(probe_frames[-1].filename).name}:{probe_frames[-1].lineno}" if probe_frames else ""
    return NotMeasured(f"zeromatrix itself failed{where}: {describe(error)}")


def describe(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        frames = traceback.extract_tb(error.__traceback__)
        callers = [frame for frame in frames if "_sitebuiltins" not in frame.filename]
        where = "/".join(Path(callers[-1].filename).parts[-2:])
        return f"SystemExit: exit({error.code!r}) called at {where}:{callers[-1].lineno}"
    if isinstance(error, Stop):
        return str(error)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if not lines:
        last = traceback.extract_tb(error.__traceback__)[-1:]
        lines = [f"at {Path(frame.filename).name}:{frame.lineno}: {frame.line}" for frame in last] or ["no message"]
    # Dynamo's wrappers open with "backend='inductor' raised:" and give the cause on the next line.
    text = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
    # Newer ones open with a headline that many faults share.
    if lines[1:] and lines[1].startswith(EXPLANATION):
        text = f"{lines[0]}: {lines[1].removeprefix(EXPLANATION)}"
    return f"{type(error).__name__}: {FAKE_ARGUMENTS.sub('(...)', text)}"
