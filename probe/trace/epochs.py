"""Follows the training's loader: which samples it draws, and during which steps it comes to the end of its data."""

from __future__ import annotations

import contextlib
import itertools
import weakref
import zlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..audit.watcher import AuditedStep, Watcher
from ..base.patching import wrap, wrap_required

MOST_INDICES, MOST_EPOCHS, FEW_BATCHES = 1 << 20, 3, 2


@dataclass
class Epoch:
    """One pass of a loader over its data."""

    dataset: Any
    # What gives the loader its indices, a batch at a time.
    sampler: Any
    # The indices that it has yet to draw.
    rest: Any
    batches: list[list[int]] = field(default_factory=list)
    # Whether the script has taken its last batch.
    is_exhausted: bool = False

    def add(self, drawn: Any) -> None:
        """A stream has no indices, and a sampler may give keys of any kind."""
        batch = drawn.tolist() if hasattr(drawn, "tolist") else drawn
        batch = batch if isinstance(batch, (list, tuple)) else [batch]
        with contextlib.suppress(TypeError, ValueError):
            self.batches.append([int(index) for index in batch])

    def whole(self) -> list[int]:
        """All of its indices. It takes the rest from the loader, so call it only once the training is over."""
        size = max(map(len, self.batches), default=1)
        for drawn in itertools.islice(self.rest, MOST_INDICES // max(size, 1)):
            self.add(drawn)
        return list(itertools.chain.from_iterable(self.batches))


class Loaders:
    """Follows every DataLoader, and knows each by its dataset. Make it before the script makes one."""

    def __init__(self) -> None:
        self.newest: int | None = None
        self.newest_indices: list[int] = []
        # Those that have given their last batch since this was emptied.
        self.ended: set[int] = set()
        # The first epochs of each.
        self.epochs: dict[int, list[Epoch]] = {}
        self.fetched: Counter[int] = Counter()
        self.batch_sizes: dict[int, int] = {}
        self.with_workers: set[int] = set()
        # The datasets whose epoch is to end now, and those that the training takes from.
        self._ending: set[int] = set()
        self._of_the_training: set[int] = set()
        self._running: weakref.WeakKeyDictionary[Any, Epoch] = weakref.WeakKeyDictionary()
        wrap(_BaseDataLoaderIter, "__next__", self._fetching)
        wrap_required(_BaseDataLoaderIter, "_next_index", self._drawing)

    def end_epoch_of(self, datasets: set[int]) -> None:
        """The evaluation that follows gets only a few batches."""
        self._ending, self._of_the_training = set(datasets), datasets

    def _is_cut(self, batches: Any) -> bool:
        dataset = id(batches._dataset)
        if dataset in self._ending and batches._num_yielded:
            self._ending.remove(dataset)
            return True
        is_for_evaluation = bool(self._of_the_training) and dataset not in self._of_the_training
        return is_for_evaluation and batches._num_yielded >= FEW_BATCHES

    def _drawing(self, draw: Any, batches: Any) -> Any:
        """Workers draw ahead of what the loader gives."""
        drawn, epoch = draw(batches), self._running.get(batches)
        if epoch is None or epoch.rest is not batches._sampler_iter:
            epoch = self._running[batches] = Epoch(batches._dataset, batches._index_sampler, batches._sampler_iter)
            earlier = self.epochs.setdefault(id(batches._dataset), [])
            if len(earlier) < MOST_EPOCHS:
                earlier.append(epoch)
        epoch.add(drawn)
        return drawn

    def _fetching(self, fetch: Any, batches: Any) -> Any:
        if self._is_cut(batches):
            raise StopIteration
        self.newest = id(batches._dataset)
        try:
            batch = fetch(batches)
        except StopIteration:
            self._end(batches)
            raise
        self.fetched[self.newest] += 1
        if batches._num_workers:
            self.with_workers.add(self.newest)
        drawn = self._running[batches].batches if batches in self._running else []
        self.newest_indices = drawn[batches._num_yielded - 1] if 0 < batches._num_yielded <= len(drawn) else []
        if batches._auto_collation:
            self.batch_sizes.setdefault(self.newest, len(self.newest_indices))
        with contextlib.suppress(TypeError):  # a stream has no length
            if batches._num_yielded == len(batches):  # a loop that counts its batches never asks for one more
                self._end(batches)
        return batch

    def _end(self, batches: Any) -> None:
        self.ended.add(id(batches._dataset))
        if batches in self._running:
            self._running[batches].is_exhausted = True


class EpochWatch(Watcher):
    """An evaluation has a loader too. The training's is the one that gave the last batch before a backward pass."""

    def __init__(self, loaders: Loaders) -> None:
        self.epoch_ends: list[int] = []
        # For each step, a checksum of the indices that this rank's loader gave last; 0 if it gave none.
        self.index_marks: list[int] = []
        self._loaders = loaders
        self._trained_on: dict[int | None, None] = {}
        self._steps = 0

    @property
    def epochs(self) -> list[Epoch]:
        """Those of the first loader that it trained on."""
        return next((self._loaders.epochs.get(dataset, []) for dataset in self._trained_on if dataset), [])

    def backward_starts(self) -> None:
        self._trained_on[self._loaders.newest] = None

    def step_ends(self, step: AuditedStep) -> None:
        self._steps += 1
        indices = self._loaders.newest_indices
        self.index_marks.append(zlib.crc32(repr(indices).encode()) if indices else 0)
        if self._trained_on.keys() & self._loaders.ended:
            self.epoch_ends.append(self._steps)
        self._loaders.ended.clear()
