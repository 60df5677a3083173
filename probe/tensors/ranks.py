"""The probe's own collectives. They go through torch, so that a fault in an engine's can't hide itself."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import distributed

from .. import device

SUM, MAX, MIN = distributed.ReduceOp.SUM, distributed.ReduceOp.MAX, distributed.ReduceOp.MIN
# A process group, or None for this rank alone.
Group = Any
T = TypeVar("T")


def world() -> Group:
    return distributed.group.WORLD if distributed.is_initialized() else None


def count(group: Group) -> int:
    return 1 if group is None else distributed.get_world_size(group)


def rank_in(group: Group) -> int:
    return 0 if group is None else distributed.get_rank(group)


def barrier() -> None:
    if count(world()) > 1:
        distributed.barrier()


def on_device(values: torch.Tensor) -> torch.Tensor:
    """A copy that a collective can take, in fp32, which every device has."""
    return values.to(device.current(), torch.float32, copy=True)


def reduce(values: torch.Tensor, group: Group, operation: object = SUM) -> None:
    if count(group) > 1:
        distributed.all_reduce(values, operation, group)


def gathered(value: T, group: Group) -> list[T]:
    """Each rank's value, in their order."""
    values = [value] * count(group)
    if len(values) > 1:
        distributed.all_gather_object(values, value, group)
    return values


def agree(checksum: int, *groups: Group) -> bool:
    """Whether it is the same on all the ranks that these groups span."""
    halves = divmod(checksum, 1 << 16)  # which fp32 holds exactly
    extremes = on_device(torch.tensor([*halves, *(-half for half in halves)], device="cpu"))
    for group in groups:
        reduce(extremes, group, MAX)
    return not (extremes[:2] + extremes[2:]).any()


def over_ranks(*numbers: float, operation: object = SUM) -> list[float]:
    if count(world()) == 1:
        return [float(number) for number in numbers]
    shared = on_device(torch.tensor(numbers, dtype=torch.float64, device="cpu"))
    reduce(shared, world(), operation)
    return shared.tolist()
