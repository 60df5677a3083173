"""Where changes can't be diverted: stops Python's own by an audit hook, and has Landlock refuse all others."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import struct
import sys
import urllib.parse
from typing import Any, Callable

from zeromatrix.protocol.sandbox import SHARED_MEMORY

from ..base.patching import when_imported, wrap
from .overlay import Refused
from .places import Places
from .tracer import PR_SET_NO_NEW_PRIVS, checked, libc, prctl

CREATE_RULESET, ADD_RULE, RESTRICT_SELF, ASK_VERSION, PATH_BENEATH = 444, 445, 446, 1, 1
WRITE_FILE, REMOVE_AND_MAKE, REFER, TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14
# How native writers and child processes say that they were refused.
REFUSAL = re.compile(
    r"Permission denied|cannot be opened|readonly database|unable to open database|CalledProcessError", re.IGNORECASE
)
# For each audit event, the positions of the paths that it changes, and of the folders that those start from.
CHANGES: dict[str, list[tuple[int, int | None]]] = {
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "shutil.rmtree": [(0, None)],
    "os.mkdir": [(0, 2)],
    "os.rename": [(0, 2), (1, 3)],
    "os.link": [(0, 2), (1, 3)],
    "os.symlink": [(1, 2)],
}
REMOVALS = ("os.remove", "os.rmdir", "shutil.rmtree")
CHANGES_THROUGH_LINKS: dict[str, list[tuple[int, int | None]]] = {
    "open": [(0, None)],
    "sqlite3.connect": [(0, None)],
    "os.truncate": [(0, None)],
    "os.chmod": [(0, 2)],
    "os.chown": [(0, 3)],
    "os.utime": [(0, 3)],
    "os.setxattr": [(0, None)],
    "os.removexattr": [(0, None)],
}


def refuse(places: Places, why: str, stop_rank: Callable[[str], None]) -> str:
    """Gives what is left unguarded."""

    def check(path: str, event: str = "open") -> None:
        if event == "os.mkdir":
            harmless = os.path.lexists(path) or places.leads_to_open(path)
        else:
            harmless = event in REMOVALS and not os.path.lexists(path)
        if not (harmless or places.is_open(path)):
            stop_rank(str(Refused(path, f"this machine can't divert it ({why})")))

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC):
            return
        for position, folder in CHANGES.get(event) or CHANGES_THROUGH_LINKS.get(event, []):
            if path := _path(event, arguments[position], None if folder is None else arguments[folder]):
                check(path, event)

    def saving(save: Any, value: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(f, (str, os.PathLike)):
            check(os.path.realpath(f))
        return save(value, f, *args, **kwargs)

    def registering(register: Any, name: str, kind: str) -> None:
        places.note_new(f"{SHARED_MEMORY}/{'sem.' if kind == 'semaphore' else ''}{name.lstrip('/')}")
        register(name, kind)

    sys.dont_write_bytecode = sys.dont_write_bytecode or not places.is_open(os.path.realpath(sys.prefix))
    unguarded = _landlock(places)
    sys.addaudithook(audit)
    when_imported("torch", lambda torch: wrap(torch, "save", saving))
    when_imported("multiprocessing.resource_tracker", lambda module: wrap(module, "register", registering))
    return unguarded


def _path(event: str, given: Any, folder: int | None) -> str:
    """Empty if the event changes no file by its name."""
    if isinstance(given, int):
        return ""
    text = os.fsdecode(given)
    if event == "sqlite3.connect" and text.startswith("file:"):
        address = urllib.parse.urlsplit(text)
        text = "" if re.search("mode=(ro|memory)|immutable=1", address.query) else urllib.parse.unquote(address.path)
    if not text or (event == "sqlite3.connect" and text == ":memory:") or "__pycache__" in text.split("/"):
        return ""
    if folder is not None and folder >= 0:
        text = os.path.join(f"/proc/self/fd/{folder}", text)
    if event in CHANGES_THROUGH_LINKS:
        return os.path.realpath(text)
    parent, name = os.path.split(text.rstrip("/"))
    return os.path.normpath(os.path.join(os.path.realpath(parent), name))


def landlock_version() -> int:
    """0 for the first too, as it refuses every move between two folders, which compilers and caches need."""
    version = int(libc.syscall(CREATE_RULESET, None, 0, ASK_VERSION))
    return version if version >= 2 else 0


def _landlock(places: Places) -> str:
    if not (version := landlock_version()):
        return "writes by native code and by child processes were not guarded"
    on_files = WRITE_FILE | (TRUNCATE if version >= 3 else 0)
    rights = on_files | REMOVE_AND_MAKE | REFER
    ruleset = checked(libc.syscall(CREATE_RULESET, struct.pack("Q", rights), 8, 0))
    exposed = []
    for place in [place or "/" for place, is_open in places.rules.items() if is_open]:
        with contextlib.suppress(OSError):
            if not os.path.lexists(place) and not os.path.splitext(place)[1]:
                os.makedirs(place, exist_ok=True)  # a rule needs something to hold on to
            opened = os.open(place, os.O_PATH)
            allowed = rights if stat.S_ISDIR(os.fstat(opened).st_mode) else on_files
            libc.syscall(ADD_RULE, ruleset, PATH_BENEATH, struct.pack("=Qi", allowed, opened), 0)
            os.close(opened)
            exposed += (
                [SHARED_MEMORY if place == "/dev" else place] if place == "/dev" or places.holds_project(place) else []
            )
    checked(prctl(PR_SET_NO_NEW_PRIVS, 1))
    checked(libc.syscall(RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)
    kinds = "modes, owners and times" if version >= 3 else "modes, owners, times and truncation"
    return (
        f"writes by native code and by child processes were refused silently; for those, {kinds} were not guarded, "
        f"nor files in {', '.join(exposed)}"
    )
