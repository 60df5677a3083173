"""The samples of each DataLoader, before the script's own function makes a batch of them."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from typing import Any, Callable

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils import fetch

from ..base.patching import wrap, wrap_required
from . import rows
from .regrouping import Epoch, Stream

UNKNOWN = -2
IN_THIS_PROCESS = {
    "num_workers": 0,
    "timeout": 0,
    "prefetch_factor": None,
    "persistent_workers": False,
    "multiprocessing_context": None,
}


class AtLoaders:
    """Two runs know a dataset by its number, in the order in which the script gives them to loaders.

    Args:
        given: Gives the stream to replay for a dataset's number. Without it, it records.
    """

    def __init__(self, given: Callable[[int], Stream | None] | None) -> None:
        self.streams: dict[int, Stream] = {}
        self._given = functools.cache(given or (lambda number: None))
        self.has_replayed = False
        self._records = given is None
        self._datasets: list[Any] = []
        self._begun: dict[int, int] = {}
        wrap(DataLoader, "__init__", self._making)
        wrap(DataLoader, "__len__", self._measuring)
        wrap_required(DataLoader, "_get_iterator", self._iterating)

    def number_of(self, key: int) -> int:
        """From a dataset's id. UNKNOWN for that of a loader which is not torch's own."""
        return next((number for number, dataset in enumerate(self._datasets) if id(dataset) == key), UNKNOWN)

    def _making(self, make: Any, loader: Any, /, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(make).bind(loader, *args, **kwargs)
        call.arguments.update(IN_THIS_PROCESS)
        make(*call.args, **call.kwargs)
        if self.number_of(id(loader.dataset)) == UNKNOWN:
            self._datasets.append(loader.dataset)

    def _measuring(self, measure: Any, loader: Any) -> int:
        """A schedule often follows from it."""
        stream = self._given(self.number_of(id(loader.dataset)))
        return (stream and stream.length) or measure(loader)

    def _iterating(self, iterate: Any, loader: Any) -> Any:
        batches, number = iterate(loader), self.number_of(id(loader.dataset))
        fetcher = batches._dataset_fetcher
        if self._records:
            stream = self.streams.setdefault(number, Stream())
            with contextlib.suppress(TypeError):  # a stream has no length
                stream.length = len(loader)
            stream.epochs.append(Epoch())
            _record(fetcher, stream)
        elif given := self._given(number):
            begun = self._begun[number] = self._begun.get(number, 0) + 1
            for epoch in given.epochs[begun - 1 : begun]:
                self._replay(fetcher, epoch)
        return batches

    def _replay(self, fetcher: fetch._BaseDatasetFetcher, epoch: Epoch) -> None:
        waiting = iter(epoch.batches)

        def collating(collate: Any, own: Any) -> Any:
            samples = next(waiting, None)
            if samples is None and epoch.is_exhausted:
                raise StopIteration
            if samples is None:
                return collate(own)
            self.has_replayed = True
            if fetcher.auto_collation:
                return collate([copy.deepcopy(sample) for sample in samples])
            return rows.put_into(collate(own), samples)

        _wrap_collate(fetcher, collating)


def _record(fetcher: fetch._BaseDatasetFetcher, stream: Stream) -> None:
    epoch = stream.epochs[-1]

    def collating(collate: Any, samples: Any) -> Any:
        if fetcher.auto_collation:
            # A row of a large tensor would take all of that along.
            epoch.batches.append([copy.deepcopy(rows.with_tensors(sample, torch.clone)) for sample in samples])
        batch = collate(samples)
        if not fetcher.auto_collation:
            epoch.batches.append(rows.taken_apart(batch, next(map(len, rows.tensors_in(batch)), 0)))
        epoch.is_exhausted = len(epoch.batches) == stream.length
        return batch

    _wrap_collate(fetcher, collating)


def _wrap_collate(fetcher: fetch._BaseDatasetFetcher, wrapper: Any) -> None:
    collate = fetcher.collate_fn
    fetcher.collate_fn = lambda samples: wrapper(collate, samples)
