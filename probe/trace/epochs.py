"""Notes the steps during which the training's loader comes to the end of its data."""

from __future__ import annotations

import contextlib
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..audit.watcher import AuditedStep, Watcher
from ..base.patching import wrap


class Loaders:
    """Follows every DataLoader, and knows each by its dataset. Make it before the script makes one."""

    def __init__(self) -> None:
        self.newest: int | None = None
        # Those that have given their last batch since this was emptied.
        self.ended: set[int] = set()
        wrap(_BaseDataLoaderIter, "__next__", self._fetching)

    def _fetching(self, fetch: Any, batches: Any) -> Any:
        self.newest = dataset = id(batches._dataset)
        try:
            batch = fetch(batches)
        except StopIteration:
            self.ended.add(dataset)
            raise
        with contextlib.suppress(TypeError):  # a stream has no length
            if batches._num_yielded == len(batches):  # a loop that counts its batches never asks for one more
                self.ended.add(dataset)
        return batch


class EpochWatch(Watcher):
    """An evaluation has a loader too. The training's is the one that gave the last batch before a backward pass."""

    def __init__(self, loaders: Loaders) -> None:
        self.epoch_ends: list[int] = []
        self._loaders = loaders
        self._trained_on: set[int | None] = set()
        self._steps = 0

    def backward_starts(self) -> None:
        self._trained_on.add(self._loaders.newest)

    def step_ends(self, step: AuditedStep) -> None:
        self._steps += 1
        if self._trained_on & self._loaders.ended:
            self.epoch_ends.append(self._steps)
        self._loaders.ended.clear()
