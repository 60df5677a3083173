"""The file system as a run sees it: the real one, with the run's changes laid over it.

A change to /a/b is kept as UPPER/a/b. A folder there that stands for a real one names that in its ORIGIN link, and
lists the real entries that were removed in its REMOVED folder. All of this is on disk and changes in single steps, so
ranks on any node share it without a lock, and a later run can start from it.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import uuid
from typing import NamedTuple

from zeromatrix.protocol.sandbox import ORIGIN, REMOVED, STAND_IN, UPLOADS, Sandbox

from .kernel import failure
from .places import SandboxPlaces
from .refusal import Refused
from .untouched import FolderState, Revision

# What one rank may copy in all, of files that it opens to change them in place.
COPY_LIMIT = 1 << 30
MOST_LINKS = 40


class OverlayEntry(NamedTuple):
    # As the run knows it, without links. The root is "".
    path: str
    parent: OverlayEntry | None
    # Where it is now, and its st_mode; 0 if there is no such entry.
    actual: str
    mode: int = 0
    is_open: bool = False
    # Whether it has its own entry under UPPER.
    is_diverted: bool = False
    # The real folder whose entries show in it.
    origin: str | None = None

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_the_users(self) -> bool:
        """Whether a change to `actual` would change something of the user's."""
        return bool(self.mode) and not self.is_open and (not self.is_diverted or self.actual == self.path)


def _mode(path: str) -> int:
    try:
        return os.lstat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _stood_for(link: str) -> str | None:
    target = os.readlink(link)
    return target[len(STAND_IN) :] if target.startswith(f"{STAND_IN}/") else None


class Overlay:
    def __init__(self, sandbox: Sandbox, places: SandboxPlaces) -> None:
        self.places = places
        self._upper = os.path.realpath(sandbox.upper)
        self._project = os.path.realpath(sandbox.project)
        self._staging = os.path.realpath(sandbox.staging)
        self._root = OverlayEntry("", None, "", stat.S_IFDIR, places.is_open(""), True, "")
        self._copied = 0
        self.revision = Revision(sandbox)

    def known_as(self, actual: str) -> str:
        """The run's name for a place that the kernel names, such as an open folder."""
        return actual[len(self._upper) :] if actual.startswith(f"{self._upper}/") else actual

    def find(self, path: str, follow: bool, thread: int) -> tuple[OverlayEntry, bool]:
        """Resolves an absolute path as the kernel does. Also says whether the kernel would come to the same place."""
        entry, same, links = self._root, True, 0
        names = path.split("/")[::-1]
        while names:
            name = names.pop()
            if not name:
                continue
            if not entry.is_folder:
                raise failure(errno.ENOTDIR if entry.mode else errno.ENOENT)
            if name in (".", ".."):
                entry = entry if name == "." else entry.parent or entry
                continue
            child, target = self._child(entry, name), None
            same = same and child.actual == child.path
            if child.is_open and child.actual != child.path:
                target = child.actual
            elif stat.S_ISLNK(child.mode) and (follow or any(names)):
                target = self._target(child, thread)
                same = same and not (target and target != self.known_as(target))
            if target is None:
                entry = child
                continue
            if (links := links + 1) > MOST_LINKS:
                raise failure(errno.ELOOP)
            names += self.known_as(target).split("/")[::-1]
            entry = self._root if target.startswith("/") else entry
        if entry.is_folder and entry.is_the_users and entry.actual != entry.path:
            # A descriptor of the real folder would not tell under which name it was opened.
            entry = entry._replace(actual=self._own_folder(entry), is_diverted=True)
        return entry, same

    def state_of(self, folder: str, thread: int) -> FolderState:
        entry, same = self.find(folder, True, thread)
        if not (same and entry.is_folder):
            return FolderState.DIVERTED
        if not _mode(self._upper + entry.path):
            return FolderState.UNCHANGED
        return FolderState.HAS_CHANGES if entry.path == folder else FolderState.DIVERTED

    def _target(self, link: OverlayEntry, thread: int) -> str | None:
        """None for a link of /proc that leads to something without a name, such as a pipe."""
        if link.path in ("/proc/self", "/proc/thread-self"):
            return str(thread)
        target = os.readlink(link.actual)
        nameless = link.path.startswith("/proc/") and (target.endswith((" (deleted)", "]")) or "anon_inode:" in target)
        if link.is_the_users and link.actual != link.path:
            # At a git ref, a relative link in a stand-in must still reach what lies beside the real project.
            leads_to = os.path.normpath(os.path.join(os.path.dirname(link.path), target))
            if not leads_to.startswith(f"{self._project}/"):
                return os.path.join(os.path.dirname(link.actual), target)
        return None if nameless else target

    def _child(self, folder: OverlayEntry, name: str) -> OverlayEntry:
        path, rule = f"{folder.path}/{name}", self.places.rule(folder.path, name)
        upper = self._upper + path
        is_open = folder.is_open if rule is None else rule
        if is_open:
            return OverlayEntry(path, folder, path, _mode(path), is_open=True, origin=path)
        if folder.is_diverted or folder.is_open:
            mode = _mode(upper)
            if stat.S_ISDIR(mode):
                origin = os.readlink(f"{upper}/{ORIGIN}") if _mode(f"{upper}/{ORIGIN}") else None
                return OverlayEntry(
                    path, folder, path if origin == path else upper, mode, is_diverted=True, origin=origin
                )
            if stat.S_ISLNK(mode) and (real := _stood_for(upper)):
                return self._real(path, folder, real)
            if mode:
                return OverlayEntry(path, folder, upper, mode, is_diverted=True)
            if folder.origin is None or _mode(f"{self._upper}{folder.path}/{REMOVED}/{name}"):
                return OverlayEntry(path, folder, upper)
        return self._real(path, folder, f"{folder.origin}/{name}")

    def _real(self, path: str, folder: OverlayEntry, real: str) -> OverlayEntry:
        mode = _mode(real)
        if stat.S_ISLNK(mode) and (stood_for := _stood_for(real)):
            real, mode = stood_for, _mode(stood_for)
        return OverlayEntry(path, folder, real, mode, is_open=real != path and self.places.is_open(real), origin=real)

    def listing(self, folder: OverlayEntry) -> dict[str, os.DirEntry[str]]:
        found: dict[str, os.DirEntry[str]] = {}
        upper = self._upper + folder.path
        if folder.origin is not None:
            found = {each.name: each for each in os.scandir(folder.origin or "/")}
        if folder.is_diverted:
            for name in os.listdir(f"{upper}/{REMOVED}") if _mode(f"{upper}/{REMOVED}") else []:
                if not self.places.rules.get(f"{folder.path}/{name}"):
                    found.pop(name, None)
            ours = (ORIGIN, REMOVED, UPLOADS)
            found.update({each.name: each for each in os.scandir(upper) if each.name not in ours})
        return found

    def lists_differently(self, folder: OverlayEntry) -> bool:
        """Whether the kernel's listing of `actual` would be wrong."""
        if folder.is_open or (folder.is_diverted and folder.origin is not None):
            return not folder.is_open
        with os.scandir(folder.actual) as entries:
            return any(each.is_symlink() and _stood_for(each.path) for each in entries)

    def place_for(self, new: OverlayEntry) -> str:
        """Where to make an entry, or to put one in its stead."""
        if new.is_open:
            if not new.mode:
                self.places.note_new(new.path)
            return new.actual
        if new.parent is None:
            raise failure(errno.EBUSY)
        if new.parent.is_the_users and not os.access(new.parent.actual or "/", os.W_OK):
            raise failure(errno.EACCES)
        self._own_folder(new.parent)
        return self._upper + new.path

    def place_for_folder(self, new: OverlayEntry) -> str:
        """An open place is real, so the folders that lead to it must be."""
        assert new.parent is not None
        real = f"{new.parent.origin}/{os.path.basename(new.path)}"
        if new.parent.origin is not None and self.places.leads_to_open(real) and not _mode(real):
            return real
        return self.place_for(new)

    def can_copy(self, file: OverlayEntry) -> bool:
        return self._copied + os.lstat(file.actual).st_size <= COPY_LIMIT

    def own_copy(self, file: OverlayEntry, empty: bool = False) -> str:
        """The run's own copy of a file of the user's."""
        assert file.parent is not None
        self._own_folder(file.parent)
        upper, staged = self._upper + file.path, self._staged()
        if empty:
            os.close(os.open(staged, os.O_CREAT | os.O_WRONLY, stat.S_IMODE(file.mode) | stat.S_IWUSR))
        else:
            self._copy(file, staged)
        try:
            os.link(staged, upper, follow_symlinks=False)
        except FileExistsError:  # another rank was first, or it is a stand-in
            if os.path.islink(upper) and _stood_for(upper):
                os.replace(staged, upper)
        except PermissionError:  # a file system without hard links
            os.replace(staged, upper)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(staged)
        return upper

    def _copy(self, file: OverlayEntry, to: str) -> None:
        if not self.can_copy(file):
            why = f"the run would need its own copy, and copies at most {COPY_LIMIT >> 30} GiB"
            raise Refused(f"changed {file.path}", why)
        self._copied += os.lstat(file.actual).st_size
        shutil.copy2(file.actual, to, follow_symlinks=False)

    def _own_folder(self, folder: OverlayEntry) -> str:
        upper = self._upper + folder.path
        if folder.parent is not None and not folder.is_diverted and not _mode(upper):
            self._own_folder(folder.parent)
            staged = self._staged()
            os.mkdir(staged)
            os.symlink(str(folder.origin), f"{staged}/{ORIGIN}")
            try:
                os.rename(staged, upper)
            except OSError:
                shutil.rmtree(staged)
                if not _mode(upper):  # else another rank was first
                    raise
            self.revision.renew()
        return upper

    def _staged(self) -> str:
        return f"{self._staging}/{uuid.uuid4().hex}"

    def remove(self, entry: OverlayEntry) -> None:
        if entry.is_folder and self.listing(entry):
            raise failure(errno.ENOTEMPTY)
        upper = self.place_for(entry)
        self._hide_the_real(entry)
        if entry.is_folder and _mode(upper):
            os.rename(upper, staged := self._staged())
            shutil.rmtree(staged)
        elif _mode(upper):
            os.unlink(upper)

    def _hide_the_real(self, entry: OverlayEntry) -> None:
        assert entry.parent is not None
        name = os.path.basename(entry.path)
        if entry.parent.origin is not None and _mode(f"{entry.parent.origin}/{name}"):
            removed = f"{self._upper}{entry.parent.path}/{REMOVED}"
            os.makedirs(removed, exist_ok=True)
            os.close(os.open(f"{removed}/{name}", os.O_CREAT | os.O_WRONLY, 0o600))

    def link(self, file: OverlayEntry, new: OverlayEntry) -> None:
        """A second name for a file of the user's. A real hard link would let a write through."""
        if new.is_open or stat.S_ISLNK(file.mode):
            self._copy(file, self.place_for(new))
        else:
            os.symlink(STAND_IN + file.actual, self.place_for(new))

    def rename(self, old: OverlayEntry, new: OverlayEntry) -> None:
        """It copies nothing of the user's, unless `new` is open."""
        if new.path.startswith(f"{old.path}/"):
            raise failure(errno.EINVAL)
        if new.mode and old.is_folder != new.is_folder:
            raise failure(errno.EISDIR if new.is_folder else errno.ENOTDIR)
        if new.is_folder and self.listing(new):
            raise failure(errno.ENOTEMPTY)
        source, target = self.place_for(old), self.place_for(new)
        if old.is_folder and not old.is_open:
            self._own_folder(old)
            if new.is_open and self._shows_real_files(source):
                raise Refused(f"moved {old.path} to {new.path}", "that would move the real files in it")
        elif old.is_the_users and (new.is_open or stat.S_ISLNK(old.mode)):
            self.own_copy(old)
        elif old.is_the_users and not _mode(source):
            os.symlink(STAND_IN + old.actual, source)
        if new.is_folder and not new.is_open:
            self.remove(new)
        if not old.is_open:
            self._hide_the_real(old)
        _move(source, target)

    @staticmethod
    def _shows_real_files(upper: str) -> bool:
        paths = (f"{folder}/{name}" for folder, folders, files in os.walk(upper) for name in (*folders, *files))
        return any(os.path.islink(path) and (path.endswith(f"/{ORIGIN}") or _stood_for(path)) for path in paths)


class DownloadOverlay(Overlay):
    """What a library sees while it downloads: its cache is real, but for what the run itself has changed in it."""

    def find(self, path: str, follow: bool, thread: int) -> tuple[OverlayEntry, bool]:
        entry, same = super().find(path, follow, thread)
        if entry.actual == entry.path and self.places.is_download_cache(entry.path):
            entry = entry._replace(is_open=True)
        return entry, same


def _move(source: str, target: str) -> None:
    """UPPER may lie on another file system than the place that it stands for."""
    try:
        os.rename(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        if mode := _mode(target):
            (os.rmdir if stat.S_ISDIR(mode) else os.unlink)(target)
        shutil.move(source, target)
