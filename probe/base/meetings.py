"""Lets the ranks meet through files. A collective has a time limit, and may not match up after an exception."""

from __future__ import annotations

import json
import math
import time
from pathlib import Path
from typing import Any

LONGEST_PAUSE = 0.05


class Meetings:
    """Every rank makes one for the same folder, and comes to the same meetings in the same order."""

    def __init__(self, folder: Path, rank: int, count: int) -> None:
        self._folder, self._rank, self._count = folder, rank, count
        self._held = 0

    def gather(self, value: Any = None, patience: float = math.inf) -> list[Any]:
        """Each rank's value, in their order; fewer if some have not come within `patience` seconds."""
        if self._count == 1:
            return [value]
        scratch = self._next / f"{self._rank:06}.tmp"
        scratch.write_text(json.dumps(value), encoding="utf-8")
        scratch.replace(scratch.with_suffix(".json"))
        start = time.monotonic()
        while len(self._arrived()) < self._count and (waited := time.monotonic() - start) < patience:
            time.sleep(min(0.001 + waited / 20, LONGEST_PAUSE))
        values = self.waiting()
        self._held += 1
        return values

    def waiting(self) -> list[Any]:
        """The values of the ranks that have come to the next meeting."""
        return [json.loads(file.read_text("utf-8")) for file in self._arrived()]

    @property
    def _next(self) -> Path:
        folder = self._folder / str(self._held)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _arrived(self) -> list[Path]:
        # By listing the folder: a network file system remembers for a long time that a name was not there.
        return sorted(self._next.glob("*.json"))
