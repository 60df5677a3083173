"""Every system call that names a file, and what it becomes in the overlay."""

from __future__ import annotations

import errno
import os
import re
import stat
import struct
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from .journal import Journal
from .kernel import failure
from .overlay import Overlay, OverlayEntry
from .own_processes import OwnProcesses, proc_fields
from .refusal import Refused
from .tracer import Answer, Call, Changed
from .untouched import MAY_HOLD_SECRETS, Untouched

AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_REMOVEDIR, AT_SYMLINK_FOLLOW, AT_EMPTY_PATH = -100, 0x100, 0x200, 0x400, 0x1000
RENAME_NOREPLACE = 1
DT_UNKNOWN, DT_DIR, DT_REG = 0, 4, 8
DIRENT = struct.Struct("QqHB")
OF_A_PROCESS = re.compile(r"/proc/(\d+)/")


class Name(NamedTuple):
    """The positions of a path among a call's arguments, of the folder that it starts from, and of its AT_ flags."""

    path: int
    folder: int | None = None
    flags: int | None = None
    follow: bool = True


class FoundPath(NamedTuple):
    entry: OverlayEntry
    position: int
    # Whether the kernel would find the same entry by itself.
    same: bool
    ending: str

    def at(self, place: str) -> dict[int, bytes]:
        """The change to the arguments that makes the call act on `place`."""
        return (
            {} if self.same and place == self.entry.path else {self.position: os.fsencode(place + self.ending or "/")}
        )


def _go_ahead(arguments: dict[int, bytes]) -> Answer:
    return Changed(arguments) if arguments else None


class FileCalls:
    def __init__(self, overlay: Overlay, untouched: Untouched, processes: OwnProcesses, journal: Journal) -> None:
        self._overlay, self._untouched, self._processes, self._journal = overlay, untouched, processes, journal
        self._listings: dict[tuple[str, int, str], deque[bytes]] = {}

    def find(self, call: Call, name: Name, text: str | None = None) -> FoundPath:
        text = call.text(name.path) if text is None else text
        flags = 0 if name.flags is None else call.integer(name.flags)
        follow = bool(flags & AT_SYMLINK_FOLLOW) or (name.follow and not flags & AT_SYMLINK_NOFOLLOW)
        if not text:
            raise failure(errno.ENOENT)
        path, start = text, ""
        if not text.startswith("/"):
            start = self._place_of(call, AT_FDCWD if name.folder is None else call.integer(name.folder))
            if not start.startswith("/"):
                raise failure(errno.ENOTDIR)
            path = f"{self._overlay.known_as(start)}/{text}"
        ending = "/" if text.endswith("/") else ""
        entry, same = self._overlay.find(path, follow or bool(ending), call.thread)
        return FoundPath(entry, name.path, same and start == self._overlay.known_as(start), ending)

    @staticmethod
    def _place_of(call: Call, descriptor: int) -> str:
        return os.readlink(f"/proc/{call.thread}/cwd") if descriptor == AT_FDCWD else call.opened(descriptor)

    def _existing(self, call: Call, name: Name) -> FoundPath:
        found = self.find(call, name)
        if not found.entry.mode:
            raise failure(errno.ENOENT)
        return found

    def _new(self, call: Call, name: Name) -> FoundPath:
        found = self.find(call, name)
        if found.entry.mode:
            raise failure(errno.EEXIST)
        return found

    def read(self, call: Call, name: Name) -> Answer:
        try:
            text = call.text(name.path)
        except OSError:  # the kernel says what is wrong, or may read what this process may not
            return None
        may_hold_secrets = MAY_HOLD_SECRETS.search(text) and call.name in ("open", "openat")
        if not text or (not may_hold_secrets and self._is_untouched(call, name, text)):
            return None
        found = self.find(call, name, text)
        if may_hold_secrets and stat.S_ISREG(found.entry.mode):
            self._journal.read_secrets_from(found.entry.actual)
        return _go_ahead(found.at(found.entry.actual))

    def _is_untouched(self, call: Call, name: Name, text: str) -> bool:
        """A quick test, which most reads pass."""
        if not text.startswith("/"):
            start = self._place_of(call, AT_FDCWD if name.folder is None else call.integer(name.folder))
            if not start.startswith("/") or self._overlay.known_as(start) != start:
                return False
            text = f"{start}/{text}"
        return self._untouched.has(text) and not os.path.islink(text)

    def change_folder(self, call: Call, name: Name | None) -> Answer:
        """What a process has remembered of its relative paths no longer holds afterwards."""
        answer = self.read(call, name) if name else None
        return self._then_renewing(answer.arguments if isinstance(answer, Changed) else {})

    def _then_renewing(self, arguments: Mapping[int, bytes | int]) -> Changed:
        def renew(result: int) -> int:
            self._overlay.revision.renew()
            return result

        return Changed(arguments, renew)

    def _going_ahead_on(self, entry: OverlayEntry, arguments: dict[int, bytes]) -> Answer:
        """Paths lead through folders and links, so their meaning changes when one is moved or removed."""
        if entry.is_folder or stat.S_ISLNK(entry.mode):
            return self._then_renewing(arguments)
        return _go_ahead(arguments)

    def open(self, call: Call, name: Name, flags_at: int | None) -> Answer:
        flags = os.O_CREAT | os.O_WRONLY | os.O_TRUNC if flags_at is None else call.integer(flags_at)
        exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        name = name._replace(follow=not (flags & os.O_NOFOLLOW or exclusive))
        changes = flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC)
        if flags & os.O_PATH or not (changes or flags & os.O_CREAT):
            return self.read(call, name)
        found = self.find(call, name)
        entry, place = found.entry, found.entry.actual
        if flags & os.O_TMPFILE == os.O_TMPFILE and entry.is_the_users:
            raise failure(errno.EOPNOTSUPP)  # as on many file systems, so every caller has another way
        if not entry.mode and flags & os.O_CREAT:
            place = self._overlay.place_for(entry)
        elif not entry.mode:
            raise failure(errno.ENOENT)
        elif changes and not exclusive:
            place = self._to_write(entry, empty=bool(flags & os.O_TRUNC))
        return _go_ahead(found.at(place))

    def _to_write(self, entry: OverlayEntry, empty: bool) -> str:
        if stat.S_ISBLK(entry.mode) and not self._overlay.places.is_named(entry.path):
            raise Refused(f"wrote to {entry.path}", "that is a disk")
        if stat.S_ISFIFO(entry.mode) and entry.is_the_users:
            raise Refused(f"wrote to {entry.path}", "that is a named pipe, which another program reads")
        if (process := OF_A_PROCESS.match(entry.path)) and not self._processes.has(int(process[1])):
            raise failure(errno.EACCES)
        if not (entry.is_the_users and stat.S_ISREG(entry.mode)):
            return entry.actual
        if not os.access(entry.actual, os.W_OK):
            raise failure(errno.EACCES)
        return self._overlay.own_copy(entry, empty)

    def truncate(self, call: Call) -> Answer:
        found = self._existing(call, Name(0))
        return _go_ahead(found.at(self._to_write(found.entry, empty=not call.arguments[1])))

    def set_attribute(self, call: Call, name: Name) -> Answer:
        """A mode, an owner or a time is not worth a large copy: there the call succeeds and does nothing."""
        if name.folder is not None and not (call.arguments[name.path] and call.text(name.path)):
            return self.set_attribute_of_descriptor(call)
        found = self._existing(call, name)
        if not found.entry.is_the_users:
            return _go_ahead(found.at(found.entry.actual))
        if stat.S_ISREG(found.entry.mode) and os.path.getsize(found.entry.actual) < 1 << 20:
            return _go_ahead(found.at(self._overlay.own_copy(found.entry)))
        return 0

    def set_attribute_of_descriptor(self, call: Call) -> Answer:
        place = self._place_of(call, call.integer(0))
        return 0 if place.startswith("/") and not self._overlay.places.is_open(place) else None

    def make(self, call: Call, name: Name) -> Answer:
        found = self._new(call, name)
        return _go_ahead(found.at(self._overlay.place_for(found.entry)))

    def make_folder(self, call: Call, name: Name) -> Answer:
        found = self._new(call, name)
        return _go_ahead(found.at(self._overlay.place_for_folder(found.entry)))

    def remove(self, call: Call, name: Name, folder: bool | None) -> Answer:
        """`folder` is None where the call's flags say it."""
        folder = bool(call.integer(2) & AT_REMOVEDIR) if folder is None else folder
        found = self._entry_itself(call, name)
        if found.entry.is_open:
            return self._going_ahead_on(found.entry, found.at(found.entry.actual))
        if not found.entry.mode:
            raise failure(errno.ENOENT)
        if folder != found.entry.is_folder:
            raise failure(errno.ENOTDIR if folder else errno.EISDIR)
        self._overlay.remove(found.entry)
        self._overlay.revision.renew()
        return 0

    def _entry_itself(self, call: Call, name: Name) -> FoundPath:
        text = call.text(name.path)
        if os.path.basename(text.rstrip("/")) in (".", ".."):
            raise failure(errno.EINVAL)
        return self.find(call, name, text.rstrip("/") or text)

    def rename(self, call: Call, old_name: Name, new_name: Name, flags_at: int | None = None) -> Answer:
        old, new = self._entry_itself(call, old_name), self._entry_itself(call, new_name)
        flags = 0 if flags_at is None else call.integer(flags_at)
        if not old.entry.mode:
            raise failure(errno.ENOENT)
        if old.entry.is_open and self._overlay.places.holds_project(old.entry.path):
            raise Refused(f"moved {old.entry.path}", "the project lies in it")
        if old.entry.is_open and new.entry.is_open:
            arguments = {**old.at(old.entry.actual), **new.at(self._overlay.place_for(new.entry))}
            return self._going_ahead_on(old.entry, arguments)
        if flags & ~RENAME_NOREPLACE:
            raise failure(errno.EINVAL)  # as on a file system that can't exchange two entries
        if flags and new.entry.mode:
            raise failure(errno.EEXIST)
        if old.entry.path != new.entry.path:
            self._overlay.rename(old.entry, new.entry)
            self._overlay.revision.renew()
        return 0

    def link(self, call: Call, old_name: Name, new_name: Name) -> Answer:
        old, new = self._existing(call, old_name), self._new(call, new_name)
        if old.entry.is_folder:
            raise failure(errno.EPERM)
        if not old.entry.is_the_users:
            return _go_ahead({**old.at(old.entry.actual), **new.at(self._overlay.place_for(new.entry))})
        self._overlay.link(old.entry, new.entry)
        return 0

    def working_folder(self, call: Call) -> Answer:
        try:
            actual = self._place_of(call, AT_FDCWD)
        except OSError:
            return None
        if (known := self._overlay.known_as(actual)) == actual:
            return None
        text = os.fsencode(known) + b"\0"
        if len(text) > call.arguments[1]:
            raise failure(errno.ERANGE)
        call.write(call.arguments[0], text)
        return len(text)

    def list_folder(self, call: Call) -> Answer:
        """The kernel lists as well, so that the descriptor's position tells a new listing from one that goes on."""
        descriptor = call.integer(0)
        actual = self._place_of(call, descriptor)
        path = self._overlay.known_as(actual)
        if not path.startswith("/") or (path == actual and self._overlay.places.is_open(path)):
            return None
        key = (proc_fields(call.thread, "status").get("Tgid", ""), descriptor, path)
        position = proc_fields(call.thread, f"fdinfo/{descriptor}").get("pos")
        if position == "0":
            self._start_listing(key, call.thread)
        if position is not None and key not in self._listings:
            return None

        def next_part(size: int) -> int:
            # gVisor tells no position, but always begins with ".".
            if position is None and size and call.read(call.arguments[1] + DIRENT.size, 2) == b".\0":
                self._start_listing(key, call.thread)
            if (records := self._listings.get(key)) is None:
                return size
            part = bytearray()
            while records and len(part) + len(records[0]) <= call.integer(2):
                part += records.popleft()
            call.write(call.arguments[1], bytes(part))
            return len(part) if part or not records else -errno.EINVAL

        return Changed({}, next_part)

    def _start_listing(self, key: tuple[str, int, str], thread: int) -> None:
        self._listings.pop(key, None)
        folder = self._overlay.find(key[-1], True, thread)[0]
        if folder.is_folder and self._overlay.lists_differently(folder):
            self._listings[key] = self._records(folder)

    def _records(self, folder: OverlayEntry) -> deque[bytes]:
        """Each is a linux_dirent64."""
        entries = [(".", 1, DT_DIR), ("..", 1, DT_DIR)]
        for name, each in self._overlay.listing(folder).items():
            entries.append((name, each.inode(), _kind(each)))
        records: deque[bytes] = deque()
        for position, (name, inode, kind) in enumerate(entries, 1):
            text = os.fsencode(name)
            size = (DIRENT.size + len(text) + 8) & ~7
            records.append((DIRENT.pack(inode, position, size, kind) + text).ljust(size, b"\0"))
        return records


def _kind(entry: os.DirEntry[str]) -> int:
    if entry.is_dir(follow_symlinks=False):
        return DT_DIR
    return DT_REG if entry.is_file(follow_symlinks=False) else DT_UNKNOWN
