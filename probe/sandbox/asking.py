"""How the probe inside the sandbox talks to its tracer: by a call of `faccessat` that no other program would make."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from enum import IntEnum

from .kernel import syscall

# In place of a folder's descriptor.
ASKING = 0x7A65726E


class TracerRequest(IntEnum):
    # How far the run has changed a folder, as a `FolderState`.
    SURVEY = 100
    # What the calling thread does from now on, or no longer does.
    START_HTTP = 101
    END_HTTP = 102
    START_DOWNLOAD = 103
    END_DOWNLOAD = 104


def ask(request: TracerRequest, path: str = "") -> int:
    return syscall("faccessat", ASKING, os.fsencode(path), int(request))


@contextlib.contextmanager
def _between(start: TracerRequest, end: TracerRequest) -> Iterator[None]:
    ask(start)
    try:
        yield
    finally:
        ask(end)


def as_a_guarded_client() -> contextlib.AbstractContextManager[None]:
    """Meanwhile this thread may connect to any address, as each request that it sends there will be judged."""
    return _between(TracerRequest.START_HTTP, TracerRequest.END_HTTP)


def as_a_download() -> contextlib.AbstractContextManager[None]:
    """Meanwhile this thread really writes into the libraries' download caches."""
    return _between(TracerRequest.START_DOWNLOAD, TracerRequest.END_DOWNLOAD)
