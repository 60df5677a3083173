"""Ends a `Dataset.map` that would take long after its first rows, and repeats those to the data set's length.

The length stays because schedules and splits follow from it. Every rank, run and side must end at the same row, so the
first to come to each power of two leaves its decision there for all the others.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Callable

from ..base.patching import wrap
from ..sandbox.guards import Guards

# A map is cut once it has run for the first, if it is on its way to more than the second.
SHORTEST_SECONDS, LONGEST_SECONDS = 10, 60
# In the folder of cuts. It leads to the folder of the side that ran first.
FIRST_SIDE = "first-side"


class SlowMaps:
    def __init__(self, guards: Guards, dataset: Any) -> None:
        self._journal, self._preprocessing = guards.journal, guards.sandbox.preprocessing
        self._maps_of_length: Counter[int] = Counter()
        # Of the map that is under way. Its worker processes inherit it.
        self._decisions: Path | None = None
        # The first row of the shard that is about to be read.
        self._offset: int | None = None
        # The script could save the repeated rows in a real place.
        may_cut = not (guards.sandbox.named or guards.sandbox.addresses)
        if may_cut and inspect.isgeneratorfunction(getattr(dataset, "_map_single", None)):
            wrap(dataset, "_map_single", self._mapping_a_shard)
            dataset._map_single = staticmethod(dataset._map_single)
            wrap(dataset, "__iter__", self._reading_rows)
            wrap(dataset, "iter", self._reading_batches)

    def limited(self, data: Any, run_the_map: Callable[[], Any]) -> Any:
        if self._decisions is not None:  # a map inside another's function
            return run_the_map()
        rows = len(data)
        self._maps_of_length[rows] += 1
        _agreed(Path(self._preprocessing.cuts, FIRST_SIDE), self._preprocessing.folder)
        decisions = self._decisions = Path(self._preprocessing.cuts, f"{rows}-{self._maps_of_length[rows]}")
        try:
            result = run_the_map()
        finally:
            self._decisions = None
        left_out = sum(int(os.readlink(decision)) for decision in decisions.glob("*"))
        if not (left_out and len(result)):
            return result
        done = rows - left_out
        self._journal.remark(f"a slow `datasets.map` was computed for {done} of its {rows} rows, which were repeated")
        return _repeated(result, round(len(result) * rows / done))

    def _mapping_a_shard(self, map_single: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        self._offset = kwargs.get("offset", 0) if self._decisions else None
        try:
            yield from map_single(*args, **kwargs)
        finally:
            self._offset = None

    def _reading_rows(self, read: Any, shard: Any) -> Iterator[Any]:
        return self._reading(read(shard), len(shard), batch_size=1)

    def _reading_batches(self, read: Any, shard: Any, batch_size: int, *args: Any, **kwargs: Any) -> Iterator[Any]:
        return self._reading(read(shard, batch_size, *args, **kwargs), len(shard), batch_size)

    def _reading(self, items: Iterator[Any], rows: int, batch_size: int) -> Iterator[Any]:
        """Only the first reading in a shard's map is that shard's. The function may read other data sets."""
        offset, self._offset = self._offset, None
        if offset is None or self._decisions is None:
            return items
        return self._until_cut(items, rows, batch_size, self._decisions / str(offset))

    def _until_cut(self, items: Iterator[Any], rows: int, batch_size: int, shard: Path) -> Iterator[Any]:
        start = time.monotonic()
        for count, item in enumerate(items):
            if count and not count & (count - 1):  # a power of two
                done, seconds = count * batch_size, time.monotonic() - start
                is_slow = seconds > SHORTEST_SECONDS and seconds * rows / done > LONGEST_SECONDS
                proposal = rows - done if is_slow and self._is_the_first_side() else 0
                if int(_agreed(shard.with_name(f"{shard.name}-{count}"), str(proposal))):
                    return
            yield item

    def _is_the_first_side(self) -> bool:
        """Another side must not cut what this one has computed in full."""
        return os.readlink(Path(self._preprocessing.cuts, FIRST_SIDE)) == self._preprocessing.folder


def _agreed(link: Path, proposal: str) -> str:
    """The first proposal that was made there."""
    link.parent.mkdir(exist_ok=True)
    with contextlib.suppress(FileExistsError):
        link.symlink_to(proposal)
    return os.readlink(link)


def _repeated(data: Any, length: int) -> Any:
    numpy = sys.modules["numpy"]  # datasets needs it
    return data.select(numpy.arange(length) % len(data), keep_in_memory=True)
