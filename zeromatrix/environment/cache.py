"""The cache of built environments.

envs/KEY/ready.json names the folder beside it that was built to the end. A rebuild goes into a new folder,
so an interrupted build is never used and a failed one loses nothing.
"""

import contextlib
import json
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import BaseFileLock

from zeromatrix.base import locks
from zeromatrix.base.files import cache_folder, digest, own_folders, read_json, write_whole
from zeromatrix.base.log import Log
from zeromatrix.environment import compiled, inventory, uv
from zeromatrix.environment.downloads import DownloadLog
from zeromatrix.environment.install import Builder, site_packages, undeclared
from zeromatrix.environment.recipe import InstallRecipe, Site


@dataclass(frozen=True)
class Environment:
    folder: Path
    site: Site
    versions: dict[str, str]

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    @property
    def program_folders(self) -> list[Path]:
        host = self.site.host
        return [self.folder / "bin", *([host.python.path.parent] if host else [])]

    @property
    def build_caches(self) -> Path:
        return self.folder / "caches"

    @property
    def bytecode_of_the_host(self) -> Path:
        """No bytecode may be written beside a host's packages."""
        return self.folder / "pycache"

    @contextlib.contextmanager
    def build_cache(self, purpose: str) -> Iterator["BuildCache"]:
        """A folder for compilers, ours alone. One whose last user was killed may hold locks and half files."""
        stem = self.build_caches / purpose
        idle = _idle_caches.setdefault(stem, [])
        try:
            folder, lock = idle.pop()
        except IndexError:
            folder, lock = _first_free_cache(stem)
        try:
            yield BuildCache(folder)
        finally:
            idle.append((folder, lock))


# A command keeps each cache that it has taken until it ends, as a fork server can't be told of another.
_idle_caches: dict[Path, list[tuple[Path, BaseFileLock]]] = {}


def _first_free_cache(stem: Path) -> tuple[Path, BaseFileLock]:
    number = 0
    while (lock := locks.try_lock(Path(f"{stem}{number}.lock"))) is None:
        number += 1
    return Path(f"{stem}{number}"), lock


class BuildCache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._unfinished = folder / "unfinished"
        if self._unfinished.exists():
            shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)
        self._unfinished.touch()

    def finished(self) -> None:
        self._unfinished.unlink(missing_ok=True)


def homes() -> list[Path]:
    return own_folders(cache_folder() / "envs")


def build_lock(home: Path) -> Path:
    return home.with_suffix(".lock")


def in_use(folder: Path) -> bool:
    """Whether any process uses this environment. Ask only while holding the build lock."""
    for mark in (folder / "users").glob("*"):
        if locks.is_held(mark):
            return True
        mark.unlink(missing_ok=True)
    return False


def _listing(folder: Path) -> str:
    return digest(sorted(path.name for path in site_packages(folder).glob("*.*-info")))


def built_versions(recipe: InstallRecipe) -> dict[str, str]:
    """The versions in this recipe's environment; none if it has never been built."""
    return dict(read_json(cache_folder() / "envs" / recipe.key / "ready.json").get("versions", {}))


@contextlib.contextmanager
def provide(
    recipe: InstallRecipe, log: Log, progress: Callable[[str], None], built_since: float = 0, resolve: bool = False
) -> Iterator[Environment]:
    """One built before `built_since` is built anew; with `resolve`, so is one for which there are newer releases."""
    home = cache_folder() / "envs" / recipe.key
    with locks.locked(build_lock(home), lambda: progress("waiting for another run's install")):
        ready = read_json(home / "ready.json")
        folder = home / ready.get("folder", "none")
        # Judged before a refresh too: the rebuild must not link to the same damaged files.
        is_fit = ready and _intact(recipe, folder, ready, log) and ready["built"] >= built_since
        is_outdated = is_fit and resolve and _is_outdated(recipe, folder, ready["versions"], log, progress)
        if is_fit and not is_outdated:
            compiled.drop_damaged(folder)
            log.write(f"reusing the environment {home.name}")
            (home / "ready.json").touch()  # `clean` goes by last use
        else:
            progress("installing")
            folder = home / secrets.token_hex(3)
            versions = _build(recipe, folder, DownloadLog(log, progress), refresh=built_since > 0)
            ready = {"folder": folder.name, "label": recipe.label, "built": time.time(), "versions": versions}
            write_whole(home / "ready.json", json.dumps({**ready, "listing": _listing(folder)}))
        for other in home.iterdir():
            if other.is_dir() and other != folder and not in_use(other):
                shutil.rmtree(other, ignore_errors=True)
        mark = folder / "users" / secrets.token_hex(6)
        lock = locks.try_lock(mark)
    assert lock is not None
    try:
        yield Environment(folder, recipe.site, ready["versions"])
    finally:
        compiled.note_sizes(folder)
        mark.unlink(missing_ok=True)
        lock.release()


def _intact(recipe: InstallRecipe, folder: Path, ready: dict[str, Any], log: Log) -> bool:
    if damage := inventory.damage(folder):
        log.write(f"the environment {folder.parent.name} is damaged: {damage}")
        # A changed file is a hard link into uv's cache, where it has changed too. A deleted one is still there.
        _forget_downloads(recipe, inventory.packages_of(folder, damage.changed), log)
    if lacking := undeclared(recipe, folder, ready["versions"]):
        log.write(f"the environment {folder.parent.name} lacks {lacking.requirement.text}")
    return not (damage or lacking) and (folder / "bin" / "python").exists() and ready.get("listing") == _listing(folder)


def _is_outdated(
    recipe: InstallRecipe, folder: Path, versions: dict[str, str], log: Log, progress: Callable[[str], None]
) -> bool:
    progress("looking for newer releases")
    with locks.scratch_folder() as scratch:
        return Builder(recipe, folder, scratch, log, refresh=False).is_outdated(versions)


def _forget_downloads(recipe: InstallRecipe, packages: set[str], log: Log) -> None:
    if packages:
        with locks.scratch_folder() as scratch:
            uv.run(["cache", "clean", *sorted(packages)], recipe.site.variables, log, scratch)


def _build(recipe: InstallRecipe, folder: Path, log: Log, refresh: bool) -> dict[str, str]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        versions = _install(recipe, folder, log, refresh)
        if damage := inventory.against_records(folder):
            # Only once: what still differs after a new download is how the wheel was made.
            log.write(f"uv's cache is damaged: {damage}")
            _forget_downloads(recipe, inventory.packages_of(folder, [*damage.missing, *damage.changed]), log)
            shutil.rmtree(folder)
            versions = _install(recipe, folder, log, refresh)
        inventory.take(folder)
        return versions
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.rmdir(folder.parent)
        raise


def _install(recipe: InstallRecipe, folder: Path, log: Log, refresh: bool) -> dict[str, str]:
    with locks.scratch_folder() as scratch:
        return Builder(recipe, folder, scratch, log, refresh).build()
