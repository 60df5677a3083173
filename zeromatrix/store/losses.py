"""Marks the rows whose result could not be stored, so that an older pass doesn't stand in for them.

A mark is a symbolic link whose target is the cause: that takes no block of a full disk. Where even that can't be
made, it goes into the cache folder.
"""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from zeromatrix.base.files import cache_folder, digest
from zeromatrix.model.records import Key

PREFIX = ".lost-"
LONGEST_INLINE_TARGET = 59


@dataclass(frozen=True)
class Loss:
    started: str
    cause: str

    def __str__(self) -> str:
        return f"the result of the run started at {self.started[:19]}Z could not be stored: {self.cause}"


def _places(results: Path) -> tuple[Path, Path]:
    return results, cache_folder() / "lost" / digest(str(results.resolve()))


def _marks(results: Path) -> Iterator[Path]:
    return (mark for place in _places(results) for mark in place.glob(f"{PREFIX}*"))


def mark(results: Path, key: Key, loss: Loss) -> None:
    for place in _places(results):
        with contextlib.suppress(OSError):
            place.mkdir(parents=True, exist_ok=True)
            os.symlink(loss.cause[:LONGEST_INLINE_TARGET], place / f"{PREFIX}{digest(key)}-{loss.started}")
            return


def clear(results: Path, key: Key) -> None:
    for found in _marks(results):
        if found.name.startswith(f"{PREFIX}{digest(key)}-"):
            with contextlib.suppress(OSError):
                found.unlink()


class Losses:
    def __init__(self, results: Path) -> None:
        self._newest: dict[str, Loss] = {}
        for found in sorted(_marks(results), key=lambda found: found.name):
            key, _, started = found.name.removeprefix(PREFIX).partition("-")
            with contextlib.suppress(OSError):
                self._newest[key] = Loss(started, os.readlink(found))

    def of(self, key: Key) -> Loss | None:
        return self._newest.get(digest(key)) if self._newest else None
