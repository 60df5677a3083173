"""A module's weights, of which ZeRO-3 stores only a shard on each rank."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import deepspeed
import torch

from ...tensors import ranks
from ..layout import Weight
from ..weights import NamedWeights
from .on_cpu import gathers_in_order
from .swapped import mapped


def is_sharded(tensor: torch.Tensor) -> bool:
    return getattr(tensor, "ds_tensor", None) is not None


def is_expert(tensor: torch.Tensor) -> bool:
    return getattr(tensor, "allreduce", True) is False


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


def padded_size(sharded: torch.Tensor) -> int:
    """Of each rank's shard, also while that is on NVMe."""
    return int(getattr(sharded.ds_tensor, "ds_numel", sharded.ds_tensor.numel()))


class ZeroWeights(NamedWeights):
    def shape(self, name: str) -> tuple[int, ...]:
        return shape_of(self.tensor(name))

    def is_sharded(self, name: str) -> bool:
        return is_sharded(self.tensor(name))

    def differs_by_rank(self, name: str) -> bool:
        return self.is_sharded(name) or is_expert(self.tensor(name))

    def local(self, name: str) -> torch.Tensor:
        tensor = self.tensor(name)
        return (tensor.ds_tensor if is_sharded(tensor) else tensor).data

    @contextlib.contextmanager
    def gathered(self, tensor: torch.Tensor, writes: bool = False) -> Iterator[torch.Tensor]:
        if not is_sharded(tensor):
            yield tensor
            return
        with gathers_in_order(), deepspeed.zero.GatheredParameters([tensor], modifier_rank=0 if writes else None):
            yield tensor


class Zero3Weight(Weight):
    @property
    def is_sharded(self) -> bool:
        return True

    @property
    def stays_whole(self) -> bool:
        return getattr(self.parameter, "ds_persist", True)

    def part(self) -> torch.Tensor | None:
        return self.parameter if self.parameter.numel() == self.part_size else None

    @functools.cached_property
    def _stretch(self) -> tuple[int, int]:
        """The last shards are padded."""
        padded = padded_size(self.parameter)
        start = ranks.rank_in(self.replicas) * padded
        return start, min(padded, max(0, self.part_size - start))

    def shard(self) -> tuple[int, torch.Tensor]:
        (start, size), shard = self._stretch, self.parameter.ds_tensor
        if getattr(getattr(shard, "status", None), "name", "AVAILABLE") != "AVAILABLE":
            return start, mapped(self.parameter.nvme_swapper.get_path(self.parameter), size, self.parameter.dtype)
        return start, shard if size == shard.numel() else shard.data[:size]
