"""A second line under the tracer: the kernel itself refuses a write or a signal that the tracer has let through."""

from __future__ import annotations

import contextlib
import os
import struct
from collections.abc import Iterable

from .kernel import checked, gain_no_privileges, libc

CREATE_RULESET, ADD_RULE, RESTRICT_SELF, ASK_VERSION, PATH_BENEATH = 444, 445, 446, 1, 1
WRITE_FILE, REMOVE_AND_MAKE, REFER, TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14
SIGNALS = 1 << 1
# The first version refuses every move between two folders, which compilers and caches need.
OLDEST_VERSION, WITH_TRUNCATE, WITH_SIGNALS = 2, 3, 6


def version() -> int:
    """0 where it can't be used."""
    offered = int(libc.syscall(CREATE_RULESET, None, 0, ASK_VERSION))
    return offered if offered >= OLDEST_VERSION else 0


def allow_writes_only_under(folders: Iterable[str]) -> None:
    """For this thread and all that it starts. A rule needs a folder that exists, so the nearest one gets it."""
    offered = version()
    if not offered:
        return
    rights = WRITE_FILE | REMOVE_AND_MAKE | REFER | (TRUNCATE if offered >= WITH_TRUNCATE else 0)
    handled = struct.pack("QQQ", rights, 0, SIGNALS if offered >= WITH_SIGNALS else 0)
    ruleset = checked(libc.syscall(CREATE_RULESET, handled, len(handled), 0))
    for folder in set(map(_nearest_folder, folders)):
        with contextlib.suppress(PermissionError):  # then the run can't write there either
            opened = os.open(folder, os.O_PATH)
            checked(libc.syscall(ADD_RULE, ruleset, PATH_BENEATH, struct.pack("=Qi", rights, opened), 0))
            os.close(opened)
    gain_no_privileges()
    checked(libc.syscall(RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def _nearest_folder(path: str) -> str:
    while path and not os.path.isdir(path):
        path = os.path.dirname(path)
    return path or "/"
