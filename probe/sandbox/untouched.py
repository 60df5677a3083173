"""Tells quickly that the run has not changed a path, so that reading it needs no help from the tracer."""

from __future__ import annotations

import mmap
import os
import posix
import re
import sys
from enum import IntEnum
from typing import Callable

from zeromatrix.protocol.sandbox import REMOVED, Sandbox

# The kernel ignores the folder's descriptor where a path is absolute, and the filter lets a call with this one pass.
UNTRACED = 0x7A65726F
# The tracer must see these being opened, so that what they hold is masked in the log.
MAY_HOLD_SECRETS = re.compile(
    r"(?:[./]|^)(?:env(?:rc|\.(?!py)[\w.]+)?|netrc|\w*(?:secret|credential)s?(?:\.(?:json|ya?ml|toml|ini|cfg|txt))?)$"
)
# What these lead to depends on the process that asks.
OF_THE_ASKER = ("/proc", "/dev/fd")
REVISION_BYTES = 8


class FolderState(IntEnum):
    UNCHANGED = 0
    # It is the real folder, and the run has changed some entries of it.
    HAS_CHANGES = 1
    # The kernel can't be left to find it.
    DIVERTED = 2


class Revision:
    """Memory that a node's processes share. It gets another value whenever the state of a folder may have changed."""

    def __init__(self, sandbox: Sandbox) -> None:
        file = os.open(sandbox.revision, os.O_RDWR | os.O_CREAT, 0o600)
        os.ftruncate(file, REVISION_BYTES)
        self.memory = mmap.mmap(file, REVISION_BYTES)
        os.close(file)

    def renew(self) -> None:
        self.memory[:] = os.urandom(REVISION_BYTES)  # two tracers that counted could arrive at the same number


class Untouched:
    def __init__(self, sandbox: Sandbox, survey: Callable[[str], int]) -> None:
        self._survey = survey
        self._upper = os.path.realpath(sandbox.upper)
        self._revision = Revision(sandbox).memory
        # No revision tells of another node's changes. Each node has to patch the environment for itself.
        self._only_under = f"{sys.prefix}/" if sandbox.spans_nodes else "/"
        self._seen = b""
        self._states: dict[str, int] = {}
        self._working_folder = ""

    def _catch_up(self) -> None:
        if (revision := self._revision[:]) != self._seen:
            self._states, self._working_folder, self._seen = {}, "", revision

    def absolute(self, path: str) -> str:
        """From the working folder of this process."""
        if path.startswith("/"):
            return path
        self._catch_up()
        folder = self._working_folder = self._working_folder or os.getcwd()
        return f"{folder}/{path}"

    def has(self, path: str) -> bool:
        """Whether the kernel finds the entry that the run should see, provided that the entry is no link."""
        self._catch_up()
        states = self._states  # another thread may replace it meanwhile
        folder, _, name = path.rpartition("/")
        if name in ("", ".", ".."):
            return False
        state = states.get(folder)
        if state is None:
            state = states[folder] = self._state_of(folder)
        if state == FolderState.HAS_CHANGES:
            return not (_exists(self._upper + path) or _exists(f"{self._upper}{folder}/{REMOVED}/{name}"))
        return state == FolderState.UNCHANGED

    def _state_of(self, folder: str) -> int:
        if folder.startswith(OF_THE_ASKER) or not f"{folder}/".startswith(self._only_under):
            return FolderState.DIVERTED
        try:
            return self._survey(folder)
        except OSError:  # the tracer will give that error
            return FolderState.DIVERTED


def _exists(path: str) -> bool:
    try:
        posix.lstat(path, dir_fd=UNTRACED)  # `os.lstat` is the shortcut, which asks this module
    except OSError:
        return False
    return True
