"""The ways a task ends early, and the one line that says why."""

from __future__ import annotations

import traceback
from pathlib import Path


class Stop(Exception):
    status = "error"

    def __init__(self, message: str, phase: str = "") -> None:
        super().__init__(message)
        self.phase = phase


class CouldNotTell(Stop):
    """Something other than the stack kept the probe from measuring."""


class StackFault(Stop):
    status = "failed"


def describe(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        frames = traceback.extract_tb(error.__traceback__)
        callers = [frame for frame in frames if "_sitebuiltins" not in frame.filename]
        where = "/".join(Path(callers[-1].filename).parts[-2:])
        return f"SystemExit: exit({error.code!r}) called at {where}:{callers[-1].lineno}"
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if not lines:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f"at {Path(frames[-1].filename).name}:{frames[-1].lineno}: {frames[-1].line}"]
    # Dynamo's wrappers open with "backend='inductor' raised:" and give the cause on the next line.
    text = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
    return f"{type(error).__name__}: {text}"
