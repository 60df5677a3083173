"""Reads fixed coordinates of many tensors in few operations, and without waiting for the device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch._utils import _flatten_dense_tensors

from .. import device

# Tensors up to this size are joined before they are read, in batches of a bounded size.
SMALL, BATCH = 1 << 13, 1 << 20
# The values of each batch, still on their device. `views.to_host` fetches them.
Sample = dict[int, torch.Tensor]


class _Batch(NamedTuple):
    slots: range
    # Where its values lie among those of all tensors.
    span: slice


class Sampler:
    """Each tensor has a slot, with its size and the flat positions to read."""

    def __init__(self, sizes: Sequence[int], positions: Sequence[torch.Tensor]) -> None:
        self._sizes = sizes
        self._batches: list[_Batch] = []
        self._batch_of: list[int] = []
        shifted, filled, count = [torch.zeros(0, dtype=torch.int64, device="cpu")], 0, 0
        for slot, (size, picked) in enumerate(zip(sizes, positions)):
            if not slot or max(size, sizes[slot - 1]) > SMALL or filled + size > BATCH:
                self._batches.append(_Batch(range(slot, slot), slice(count, count)))
                filled = 0
            shifted.append(picked + filled)
            filled, count = filled + size, count + len(picked)
            last = self._batches[-1]
            self._batches[-1] = _Batch(range(last.slots.start, slot + 1), slice(last.span.start, count))
            self._batch_of.append(len(self._batches) - 1)
        joined = torch.cat(shifted)
        self._positions = {"cpu": joined, device.kind(): joined.to(device.current())}

    def take(self, tensors: Mapping[int, torch.Tensor]) -> Sample:
        """Reads the tensors of these slots. The other slots read as zeros."""
        sample = {}
        for number in {self._batch_of[slot] for slot in tensors}:
            slots, span = self._batches[number]
            members = [tensors.get(slot) for slot in slots]
            like = next(member for member in members if member is not None)
            if len(members) > 1:
                on_host = like.is_cpu
                for at, member in enumerate(members):
                    if member is None:
                        members[at] = _widened(like.new_zeros(self._sizes[slots[at]]))
                    elif member.is_cpu != on_host or member.element_size() == 1:
                        members[at] = _widened(member).to(like.device)
                like = _flatten_dense_tensors(members)
            positions = self._positions[like.device.type][span]
            picked = like.view(-1).index_select(0, positions) if like.is_contiguous() else like.take(positions)
            sample[number] = _widened(picked)
        return sample

    def joined(self, sample: Sample) -> torch.Tensor:
        """The values of all slots in their order, from a sample that is on the host."""
        parts = [
            sample[number]
            if number in sample
            else torch.zeros(span.stop - span.start, dtype=torch.float32, device="cpu")
            for number, (_, span) in enumerate(self._batches)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts or [torch.zeros(0, device="cpu")])


def _widened(values: torch.Tensor) -> torch.Tensor:
    """To fp32 at least. torch promotes no float8."""
    return values.to(torch.promote_types(values.dtype, torch.float32)) if values.element_size() > 2 else values.float()
