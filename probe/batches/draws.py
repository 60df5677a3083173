"""Makes what a step draws at random the same in every split of its samples.

A sample is loaded with the generators seeded by its index. Any other draw depends only on the step and on the line that
asks for it, and has the same values in each row.
"""

from __future__ import annotations

import contextlib
import functools
import os
import random
import sys
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any, Callable

import torch
import torch._dynamo
from torch.utils.data._utils import fetch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..audit.watcher import AuditedStep, Watcher
from ..base.patching import when_imported, wrap
from ..base.sites import PASSED_OVER
from ..engines.protocol import Engine
from ..trace import randomness
from . import same_rows

# A loop that draws until it is content would never end. After so many draws in one pass, a line gets real ones.
MOST_REPEATS = 2048
THE_TRACE = os.path.dirname(randomness.__file__)
OF_PYTHON = ("random", "randint", "randrange", "uniform", "gauss", "normalvariate", "betavariate", "choice")
OF_NUMPY = ("rand", "randn", "random", "random_sample", "normal", "standard_normal", "uniform", "randint", "beta")


class SameDraws(Watcher):
    """Make it before the script starts. All engines share this one watcher."""

    def __init__(self) -> None:
        self._steps = 0
        self._repeats: Counter[int] = Counter()
        # Without a loader, what a script draws outside its model may be the samples themselves.
        self._is_on = self._has_fetched = self._is_collating = False
        self._was_on: list[bool] = []
        same_rows.replace_draws(self._seed)
        for name in OF_PYTHON:
            wrap(random, name, functools.partial(self._of_python, name))
        when_imported("numpy.random", self._follow_numpy)
        wrap(fetch._BaseDatasetFetcher, "__init__", self._making_fetcher)
        wrap(_BaseDataLoaderIter, "__next__", self._fetching)
        wrap(_BaseDataLoaderIter, "__init__", self._starting_epoch)

    def _seed(self) -> int | None:
        """None for a draw that is left alone."""
        if not self._is_on or torch._dynamo.is_compiling():
            return None
        frame: Any = sys._getframe()
        while frame.f_code.co_filename.startswith(PASSED_OVER):
            if frame.f_code.co_filename.startswith(THE_TRACE):  # it draws for its own sketches
                return None
            frame = frame.f_back
        if frame.f_code.co_name in ("__iter__", "__init__"):  # a sampler, or a model that is being built
            return None
        # A loader may read a step ahead.
        step = -1 if self._is_collating else self._steps
        seed = zlib.crc32(f"{frame.f_code.co_name} {frame.f_lineno} {frame.f_lasti} {step}".encode())
        self._repeats[seed] += 1
        return seed if self._repeats[seed] <= MOST_REPEATS else None

    @contextlib.contextmanager
    def _switched(self, *, is_on: bool, is_collating: bool = False) -> Iterator[None]:
        before = self._is_on, self._is_collating
        self._is_on, self._is_collating = is_on, is_collating
        try:
            yield
        finally:
            self._is_on, self._is_collating = before

    def _of_python(self, name: str, draw: Any, /, *args: Any, **kwargs: Any) -> Any:
        seed = self._seed()
        return (draw if seed is None else getattr(random.Random(seed), name))(*args, **kwargs)

    def _follow_numpy(self, module: Any) -> None:
        def drawing(name: str, draw: Any, /, *args: Any, **kwargs: Any) -> Any:
            if (seed := self._seed()) is None:
                return draw(*args, **kwargs)
            values = getattr(module.RandomState(seed), name)(*args, **kwargs)
            if getattr(values, "ndim", 0):
                values[1:] = values[:1]
            return values

        for name in OF_NUMPY:
            wrap(module, name, functools.partial(drawing, name))

    def _starting_epoch(self, start: Any, /, *args: Any, **kwargs: Any) -> None:
        with self._switched(is_on=False):
            start(*args, **kwargs)

    def _fetching(self, take: Any, batches: Any) -> Any:
        with self._switched(is_on=False):
            batch = take(batches)
        self._is_on = self._has_fetched = self._has_fetched or torch.is_grad_enabled()
        return batch

    def _making_fetcher(self, make: Any, fetcher: Any, /, *args: Any, **kwargs: Any) -> None:
        """Workers are forked, and so come here too."""
        make(fetcher, *args, **kwargs)
        fetcher.collate_fn = functools.partial(self._collating, fetcher.collate_fn)
        if isinstance(fetcher, fetch._MapDatasetFetcher):
            fetcher.dataset = _SeededByIndex(fetcher.dataset)

    def _collating(self, collate: Callable[[Any], Any], samples: Any) -> Any:
        self._repeats.clear()
        with self._switched(is_on=True, is_collating=True):
            return collate(samples)

    def engine_started(self, engine: Engine) -> None:
        if engine.optimizer is not None:
            engine.entry.register_forward_pre_hook(self._enters)
            engine.entry.register_forward_hook(self._returns, always_call=True)

    def _enters(self, *_: Any) -> None:
        self._was_on.append(self._is_on)
        self._is_on = True

    def _returns(self, *_: Any) -> None:
        self._is_on = self._was_on.pop() if self._was_on else self._is_on

    def backward_starts(self) -> None:
        self._enters()  # checkpointed layers must draw again what they drew before

    def backward_ends(self) -> None:
        self._returns()
        self._repeats.clear()

    def step_ends(self, step: AuditedStep) -> None:
        self._steps = step.number


class _SeededByIndex:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, index: Any) -> Any:
        with randomness.kept():
            randomness.seed(zlib.crc32(str(index).encode()) >> 1)
            return self._dataset[index]
