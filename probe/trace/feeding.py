"""Sees how a script feeds its model, which says how its split can be varied without its help."""

from __future__ import annotations

import random
import statistics
import sys
from collections import Counter
from typing import Any

import torch

from zeromatrix.protocol.trace import Feeding

from ..audit.watcher import AuditedStep, Watcher
from ..base.sites import Site, call_site
from . import randomness
from .epochs import Loaders
from .inputs import named_tensors

MEAN_REDUCTION = 1
# A script that changes the gradient's norm by less than this has not divided it by its accumulation.
MOST_EDIT = 0.05


class FeedingWatch(Watcher):
    def __init__(self, loaders: Loaders) -> None:
        self._loaders = loaders
        self._rows = 0
        # Of the first step: where each pass called the model from, and whether it started from a mean.
        self._passes: list[tuple[Site, bool]] = []
        self._site: Site = ()
        self._is_mean: bool | None = None
        self._is_edited = False
        # At the end of each step: how many batches each dataset's loaders had given, and where the generators stood.
        self._fetched: list[Counter[int]] = []
        self._positions: set[int] = set()

    def forward_starts(self, arguments: dict[Any, Any]) -> None:
        if not self._fetched:
            self._rows = self._rows or next((len(tensor) for _, tensor in named_tensors(arguments)), 0)
            self._site = self._site or call_site()

    def graph_built(self, roots: list[torch.Tensor]) -> None:
        if self._is_mean is None and roots and not self._fetched:
            self._is_mean = _is_a_mean(roots[0].grad_fn)

    def gradient_made(self) -> None:
        if not self._fetched:
            self._passes.append((self._site, bool(self._is_mean)))
            self._site, self._is_mean = (), None

    def passes_discarded(self) -> None:
        if not self._fetched:
            self._passes = []

    def step_ends(self, step: AuditedStep) -> None:
        self._fetched.append(Counter(self._loaders.fetched))
        self._positions.add(_position_of_all())
        self._is_edited |= step.edit is not None and abs(step.edit.factor - 1) > MOST_EDIT

    def batches_per_step(self) -> dict[int, int]:
        """By the id of each dataset that the steps take from. A loader may have read ahead before the first."""
        steps = [after - before for before, after in zip(self._fetched, self._fetched[1:])] or self._fetched
        usual = {dataset: statistics.median_high(step[dataset] for step in steps) for dataset in self._fetched[-1]}
        return {dataset: count for dataset, count in usual.items() if count}

    def describe(self, feeding: Feeding) -> None:
        taken = self.batches_per_step()
        # The passes of a GAN's discriminator come from several places, and share one batch.
        from_one_place = max(Counter(site for site, _ in self._passes if site).values(), default=1)
        feeding.accumulation = max(from_one_place, min(len(self._passes), min(taken.values(), default=1)))
        sizes = [self._loaders.batch_sizes.get(dataset, 0) for dataset in taken]
        feeding.micro_batch = next(filter(None, sizes), self._rows)
        feeding.has_loader = bool(taken)
        feeding.may_draw = len(self._positions) > 1 or not self._loaders.with_workers.isdisjoint(taken)
        feeding.adds_means = bool(self._passes) and all(is_mean for _, is_mean in self._passes) and not self._is_edited


def _is_a_mean(node: Any) -> bool:
    """Also one that is cast, or divided by 1."""
    name = type(node).__name__
    if name == "ToCopyBackward0" or (name in ("DivBackward0", "MulBackward0") and _is_one(node._saved_other)):
        return _is_a_mean(node.next_functions[0][0])
    return name == "MeanBackward0" or getattr(node, "_saved_reduction", None) == MEAN_REDUCTION


def _is_one(factor: Any) -> bool:
    return bool(torch.as_tensor(factor).eq(1).all()) if factor is not None else False


def _position_of_all() -> int:
    numpy = sys.modules.get("numpy.random")
    of_numpy = (numpy.get_state()[1].tobytes(), numpy.get_state()[2]) if numpy else ()
    return hash((randomness.position(), random.getstate(), of_numpy))
