"""Samples the module's own weights after a step: those that must not move, and those that all replicas hold."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from ..engines.layout import Layout, RowGroups, Weight, holders_of
from ..tensors import ranks
from ..tensors.sampler import Sample, Sampler
from ..tensors.views import is_packed, sample_positions, stored


@dataclass(frozen=True)
class ModuleCopies:
    frozen_moved: list[Weight]
    # The weights that several ranks hold between steps, with those ranks and a sample of each.
    replicated: list[Weight]
    holders: list[RowGroups]
    samples: tuple[torch.Tensor, ...]


class _Weights:
    def __init__(self, weights: list[Weight], sizes: list[int]) -> None:
        self.weights = weights
        positions = [sample_positions(size) for size in sizes]
        self.sampler, self.counts = Sampler(sizes, positions), [len(each) for each in positions]


def _stored_size(weight: Weight) -> int:
    return stored(weight.parameter).numel() if is_packed(weight.parameter) else weight.part_size


class ModuleRecorder:
    def __init__(self, layout: Layout) -> None:
        frozen = [weight for weight in layout.weights if not weight.optimized]
        self._frozen = _Weights(frozen, [weight.shard()[1].numel() for weight in frozen])
        # What ZeRO-3 has gathered for the moment may differ between ranks.
        shared = [
            weight for weight in layout.weights if weight.stays_whole and max(map(ranks.count, weight.holders)) > 1
        ]
        self._shared = _Weights(shared, [_stored_size(weight) for weight in shared])
        self._holders = holders_of(shared)
        self._frozen_before: Sample = {}

    def _sample_frozen(self) -> Sample:
        return self._frozen.sampler.take({at: weight.shard()[1] for at, weight in enumerate(self._frozen.weights)})

    def step_starts(self) -> None:
        """What a script does to them at another time, as with an EMA inside its model, is its own business."""
        self._frozen_before = self._sample_frozen()

    def step_ends(self) -> list[dict[Any, torch.Tensor]]:
        """Gives what must be on the host before `copies`."""
        parts = {at: part for at, weight in enumerate(self._shared.weights) if (part := weight.part()) is not None}
        self._frozen_now, self._shared_now = self._sample_frozen(), self._shared.sampler.take(parts)
        return [self._frozen_before, self._frozen_now, self._shared_now]

    def copies(self) -> ModuleCopies:
        frozen, shared = self._frozen, self._shared
        before, now = frozen.sampler.joined(self._frozen_before), frozen.sampler.joined(self._frozen_now)
        differs = (before != now) & ~(before.isnan() & now.isnan())
        parts = differs.split(frozen.counts) if differs.any() else ()
        samples = shared.sampler.joined(self._shared_now).split(shared.counts) if shared.counts else ()
        self._shared_now = {}
        moved = [weight for weight, part in zip(frozen.weights, parts) if part.any()]
        return ModuleCopies(moved, shared.weights, self._holders, samples)
