"""Locks between processes. The kernel frees them when their holder dies, so none goes stale."""

import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from zeromatrix.base import interrupts
from zeromatrix.base.files import cache_folder, own_folders


def try_lock(path: Path) -> BaseFileLock | None:
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return None
    return lock


def is_held(path: Path) -> bool:
    lock = try_lock(path)
    if lock:
        lock.release()
    return lock is None


@contextmanager
def locked(path: Path, on_wait: Callable[[], object] = lambda: None) -> Iterator[None]:
    while (lock := try_lock(path)) is None:
        on_wait()
        interrupts.pause(0.1)
    try:
        yield
    finally:
        lock.release()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private temporary folder. One left by a killed run is removed by the next."""
    parent = cache_folder() / "scratch"
    folder = parent / secrets.token_hex(6)
    with locked(parent / "sweep.lock"):
        for old in own_folders(parent, len(folder.name)):
            if not is_held(old / ".lock"):
                shutil.rmtree(old, ignore_errors=True)
        folder.mkdir(mode=0o700)
        lock = try_lock(folder / ".lock")
    assert lock is not None
    try:
        yield folder
    finally:
        for entry in folder.iterdir():
            if entry.is_dir():
                shutil.rmtree(entry, ignore_errors=True)
        with FileLock(parent / "sweep.lock"):  # unlike `locked`, this also waits after an interrupt
            lock.release()
            shutil.rmtree(folder, ignore_errors=True)
