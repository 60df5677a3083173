"""Every system call that names a file, and what it becomes in the overlay."""

from __future__ import annotations

import errno
import os
import re
import socket
import stat
import struct
from collections import deque
from pathlib import Path
from typing import Any, Callable, NamedTuple

from .overlay import Entry, Overlay, Refused, failure
from .shortcut import UNTRACED, open_environment
from .tracer import IF_ANY_BIT, IF_EQUAL, Answer, Call, Changed

AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_REMOVEDIR, AT_SYMLINK_FOLLOW, AT_EMPTY_PATH = -100, 0x100, 0x200, 0x400, 0x1000
RENAME_NOREPLACE = 1
DT_UNKNOWN, DT_DIR, DT_REG = 0, 4, 8
LONGEST_SOCKET_PATH = 107
UNIX = struct.pack("H", socket.AF_UNIX)


class Name(NamedTuple):
    """The positions of a path among a call's arguments, of the folder that it starts from, and of its AT_ flags."""

    path: int
    folder: int | None = None
    flags: int | None = None
    follow: bool = True


FIRST, LINK, AT, LINK_AT = Name(0), Name(0, follow=False), Name(1, 0), Name(1, 0, follow=False)


class Found(NamedTuple):
    entry: Entry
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
    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        self._environment = open_environment(overlay.places)
        self._listings: dict[tuple[str, int, str], deque[bytes]] = {}
        self._socket_folders: dict[str, int] = {}

    def answer(self, call: Call) -> Answer:
        handler, *details = CALLS[call.number]
        return handler(self, call, *details)

    def _find(self, call: Call, name: Name, text: str | None = None) -> Found:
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
        return Found(entry, name.path, same and start == self._overlay.known_as(start), ending)

    @staticmethod
    def _place_of(call: Call, descriptor: int) -> str:
        try:
            return os.readlink(f"/proc/{call.thread}/{'cwd' if descriptor == AT_FDCWD else f'fd/{descriptor}'}")
        except FileNotFoundError:
            raise failure(errno.EBADF) from None

    def _existing(self, call: Call, name: Name) -> Found:
        found = self._find(call, name)
        if not found.entry.mode:
            raise failure(errno.ENOENT)
        return found

    def _new(self, call: Call, name: Name) -> Found:
        found = self._find(call, name)
        if found.entry.mode:
            raise failure(errno.EEXIST)
        return found

    def read(self, call: Call, name: Name) -> Answer:
        try:
            text = call.text(name.path)
        except OSError:  # the kernel says what is wrong, or may read what this process may not
            return None
        if not text or (text.startswith(self._environment) and "/../" not in text):
            return None
        found = self._find(call, name, text)
        return _go_ahead(found.at(found.entry.actual))

    def open(self, call: Call, name: Name, flags_at: int | None) -> Answer:
        flags = os.O_CREAT | os.O_WRONLY | os.O_TRUNC if flags_at is None else call.integer(flags_at)
        exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        name = name._replace(follow=not (flags & os.O_NOFOLLOW or exclusive))
        changes = flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC)
        if flags & os.O_PATH or not (changes or flags & os.O_CREAT):
            return self.read(call, name)
        found = self._find(call, name)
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

    def _to_write(self, entry: Entry, empty: bool) -> str:
        if not (entry.is_the_users and stat.S_ISREG(entry.mode)):
            return entry.actual
        if not os.access(entry.actual, os.W_OK):
            raise failure(errno.EACCES)
        return self._overlay.own_copy(entry, empty)

    def truncate(self, call: Call) -> Answer:
        found = self._existing(call, FIRST)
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
            return _go_ahead(found.at(found.entry.actual))
        if not found.entry.mode:
            raise failure(errno.ENOENT)
        if folder != found.entry.is_folder:
            raise failure(errno.ENOTDIR if folder else errno.EISDIR)
        self._overlay.remove(found.entry)
        return 0

    def _entry_itself(self, call: Call, name: Name) -> Found:
        text = call.text(name.path)
        if os.path.basename(text.rstrip("/")) in (".", ".."):
            raise failure(errno.EINVAL)
        return self._find(call, name, text.rstrip("/") or text)

    def rename(self, call: Call, old_name: Name, new_name: Name, flags_at: int | None = None) -> Answer:
        old, new = self._entry_itself(call, old_name), self._entry_itself(call, new_name)
        flags = 0 if flags_at is None else call.integer(flags_at)
        if not old.entry.mode:
            raise failure(errno.ENOENT)
        if old.entry.is_open and self._overlay.places.holds_project(old.entry.path):
            raise Refused(old.entry.path, "the project lies in it")
        if old.entry.is_open and new.entry.is_open:
            return _go_ahead({**old.at(old.entry.actual), **new.at(self._overlay.place_for(new.entry))})
        if flags & ~RENAME_NOREPLACE:
            raise failure(errno.EINVAL)  # as on a file system that can't exchange two entries
        if flags and new.entry.mode:
            raise failure(errno.EEXIST)
        if old.entry.path != new.entry.path:
            self._overlay.rename(old.entry, new.entry)
        return 0

    def link(self, call: Call, old_name: Name, new_name: Name) -> Answer:
        old, new = self._existing(call, old_name), self._new(call, new_name)
        if old.entry.is_folder:
            raise failure(errno.EPERM)
        if not old.entry.is_the_users:
            return _go_ahead({**old.at(old.entry.actual), **new.at(self._overlay.place_for(new.entry))})
        self._overlay.link(old.entry, new.entry)
        return 0

    def socket_address(self, call: Call, makes: bool) -> Answer:
        size = call.integer(2)
        address = call.read(call.arguments[1], min(size, 128)) if size > len(UNIX) else b""
        text = os.fsdecode(address[len(UNIX) :].partition(b"\0")[0])
        if not (address.startswith(UNIX) and text):
            return None
        found = self._find(call, Name(1, follow=not makes), text)
        place = self._overlay.place_for(found.entry) if makes and not found.entry.mode else found.entry.actual
        if not found.at(place):
            return None
        if len(os.fsencode(place)) > LONGEST_SOCKET_PATH:
            folder, name = os.path.split(place)
            if folder not in self._socket_folders:
                self._socket_folders[folder] = os.open(folder, os.O_PATH)
            place = f"/proc/{os.getpid()}/fd/{self._socket_folders[folder]}/{name}"
        address = UNIX + os.fsencode(place)
        return Changed({1: address, 2: len(address) + 1})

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
        key = (_field(f"/proc/{call.thread}/status", "Tgid"), descriptor, path)
        if _field(f"/proc/{call.thread}/fdinfo/{descriptor}", "pos") == "0":
            self._listings.pop(key, None)
            folder = self._overlay.find(path, True, call.thread)[0]
            if folder.is_folder and self._overlay.lists_differently(folder):
                self._listings[key] = self._records(folder)
        if (records := self._listings.get(key)) is None:
            return None

        def next_part() -> int:
            part = bytearray()
            while records and len(part) + len(records[0]) <= call.integer(2):
                part += records.popleft()
            call.write(call.arguments[1], bytes(part))
            return len(part) if part or not records else -errno.EINVAL

        return Changed({}, next_part)

    def _records(self, folder: Entry) -> deque[bytes]:
        """Each is a linux_dirent64."""
        entries = [(".", 1, DT_DIR), ("..", 1, DT_DIR)]
        for name, each in self._overlay.listing(folder).items():
            kind = DT_UNKNOWN if each.is_symlink() else DT_DIR if each.is_dir() else DT_REG * each.is_file()
            entries.append((name, each.inode(), kind))
        records: deque[bytes] = deque()
        for position, (name, inode, kind) in enumerate(entries, 1):
            text = os.fsencode(name)
            size = (19 + len(text) + 8) & ~7
            records.append((struct.pack("QqHB", inode, position, size, kind) + text).ljust(size, b"\0"))
        return records


def _field(file: str, name: str) -> str:
    found = re.search(rf"^{name}:\s*(\S+)", os.fsdecode(Path(file).read_bytes()), re.MULTILINE)
    return found[1] if found else ""


def _each(handler: Callable[..., Answer], name: Name, *numbers: int) -> dict[int, tuple[Any, ...]]:
    return dict.fromkeys(numbers, (handler, name))


# By their numbers on x86-64.
CALLS = {
    2: (FileCalls.open, FIRST, 1),
    85: (FileCalls.open, FIRST, None),  # creat
    257: (FileCalls.open, AT, 2),
    # stat, access, execve, chdir, statfs, getxattr, listxattr
    **_each(FileCalls.read, FIRST, 4, 21, 59, 80, 137, 191, 194),
    **_each(FileCalls.read, LINK, 6, 89, 192, 195),  # lstat, readlink, lgetxattr, llistxattr
    254: (FileCalls.read, Name(1)),  # inotify_add_watch
    267: (FileCalls.read, LINK_AT),  # readlinkat
    269: (FileCalls.read, AT),  # faccessat
    **_each(FileCalls.read, Name(1, 0, 3), 262, 439),  # newfstatat, faccessat2
    322: (FileCalls.read, Name(1, 0, 4)),  # execveat
    332: (FileCalls.read, Name(1, 0, 2)),  # statx
    76: (FileCalls.truncate,),
    # chmod, chown, utime, setxattr, removexattr, utimes
    **_each(FileCalls.set_attribute, FIRST, 90, 92, 132, 188, 197, 235),
    **_each(FileCalls.set_attribute, LINK, 94, 189, 198),  # lchown, lsetxattr, lremovexattr
    **_each(FileCalls.set_attribute, AT, 261, 268),  # futimesat, fchmodat
    **_each(FileCalls.set_attribute, Name(1, 0, 3), 280, 452),  # utimensat, fchmodat2
    260: (FileCalls.set_attribute, Name(1, 0, 4)),  # fchownat
    # fchmod, fchown, fsetxattr, fremovexattr
    **dict.fromkeys((91, 93, 190, 199), (FileCalls.set_attribute_of_descriptor,)),
    83: (FileCalls.make_folder, LINK),
    258: (FileCalls.make_folder, LINK_AT),
    88: (FileCalls.make, Name(1, follow=False)),  # symlink
    266: (FileCalls.make, Name(2, 1, follow=False)),  # symlinkat
    133: (FileCalls.make, LINK),  # mknod
    259: (FileCalls.make, LINK_AT),  # mknodat
    84: (FileCalls.remove, LINK, True),
    87: (FileCalls.remove, LINK, False),
    263: (FileCalls.remove, LINK_AT, None),
    82: (FileCalls.rename, LINK, Name(1, follow=False)),
    264: (FileCalls.rename, LINK_AT, Name(3, 2, follow=False)),
    316: (FileCalls.rename, LINK_AT, Name(3, 2, follow=False), 4),
    86: (FileCalls.link, LINK, Name(1, follow=False)),
    265: (FileCalls.link, Name(1, 0, 4, follow=False), Name(3, 2, follow=False)),
    42: (FileCalls.socket_address, False),  # connect
    49: (FileCalls.socket_address, True),  # bind
    79: (FileCalls.working_folder,),
    217: (FileCalls.list_folder,),
}
# newfstatat passes where it is the C library's fstat, and where it comes from shortcut.py.
UNLESS = [(262, 3, IF_ANY_BIT, AT_EMPTY_PATH), (262, 0, IF_EQUAL, UNTRACED)]
# These would get past the table. Programs do without them, as they do on an older kernel: open_by_handle_at,
# io_uring_setup, openat2, the four *xattrat and file_setattr.
ABSENT = (304, 425, 437, 463, 464, 465, 466, 469)
