"""Shows and frees the cache's disk, and prunes old runs."""

import os
import shutil
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from zeromatrix.base import locks
from zeromatrix.base.files import cache_folder, own_folders, read_json
from zeromatrix.base.log import Log
from zeromatrix.cells.project import Project
from zeromatrix.environment import cache, uv
from zeromatrix.probing import leftovers
from zeromatrix.store import runs
from zeromatrix.store.merge import merge

DAY = 24 * 3600


@dataclass(frozen=True)
class CacheEntry:
    key: str
    stack: str
    idle_days: float
    # Its files that no earlier entry has: environments share most through hard links.
    size: int
    state: str


def disk_use(folder: Path, seen: set[int] | None = None) -> int:
    seen = set() if seen is None else seen
    total = 0
    for parent, _, files in os.walk(folder):
        for path in (parent, *(os.path.join(parent, name) for name in files)):
            try:
                status = os.lstat(path)
            except FileNotFoundError:
                continue
            if status.st_ino not in seen:
                seen.add(status.st_ino)
                total += status.st_blocks * 512
    return total


def environments(remove_after_days: float | None = None) -> list[CacheEntry]:
    """Lists them, and removes those idle for that long."""
    entries = []
    seen: set[int] = set()
    for home in cache.homes():
        ready = home / "ready.json"
        idle = (time.time() - ready.stat().st_mtime) / DAY if ready.exists() else float("inf")
        label, size = read_json(ready).get("label", "(unfinished)"), disk_use(home, seen)
        lock = locks.try_lock(cache.build_lock(home))
        try:
            state = "in use" if lock is None or any(cache.in_use(folder) for folder in _folders(home)) else "idle"
            if state == "idle" and remove_after_days is not None and idle >= remove_after_days:
                ready.unlink(missing_ok=True)  # first: a half-removed environment must not look ready
                shutil.rmtree(home)
                state = "removed"
        finally:
            if lock:
                lock.release()
        entries.append(CacheEntry(home.name, label, round(idle, 1) if idle < float("inf") else 0, size, state))
    return entries


def _folders(parent: Path) -> Iterable[Path]:
    return [path for path in parent.glob("*") if path.is_dir()]


def free_downloads(anything_in_use: bool) -> None:
    with locks.scratch_folder() as scratch:  # taking one sweeps those of killed runs
        leftovers.clear_abandoned()
        if not anything_in_use:
            # Without the user's UV_CACHE_DIR, uv cleans only zeromatrix's own cache.
            variables = {name: value for name, value in os.environ.items() if name != "UV_CACHE_DIR"}
            uv.run(["cache", "clean"], variables, Log(), scratch)
            for checkout in own_folders(cache_folder() / "tests"):
                shutil.rmtree(checkout, ignore_errors=True)


def prune_runs(project: Project, keep: int) -> list[str]:
    """Keeps each row's newest `keep` runs, every run that the matrix shows, and any that it can't read."""
    merged = merge(project)
    wanted = {row.run for row in merged.rows} | {row.run for rows in merged.history.values() for row in rows[-keep:]}
    removed = [name for name in sorted(merged.runs.keys() - wanted) if runs.remove(merged.runs[name])]
    for partial in runs.partial_folders(project.results):
        if time.time() - partial.stat().st_mtime > DAY:
            shutil.rmtree(partial, ignore_errors=True)
    return removed
