"""The audit's own collectives. They go through torch, so that a fault in DeepSpeed's can't hide itself."""

from __future__ import annotations

import torch
from deepspeed.accelerator import get_accelerator
from torch import distributed

from .layout import Weight, by_peers

SUM, MAX, MIN = distributed.ReduceOp.SUM, distributed.ReduceOp.MAX, distributed.ReduceOp.MIN


def reduced(values: torch.Tensor, operation: object = SUM, group: object = None) -> torch.Tensor:
    """All-reduces the values in fp32, which every device has."""
    if distributed.get_world_size(group) == 1:
        return values
    shared = values.to(get_accelerator().current_device_name(), torch.float32, copy=True)
    distributed.all_reduce(shared, operation, group)
    return shared.to("cpu", values.dtype)


def over_ranks(*numbers: float, operation: object = SUM) -> list[float]:
    return reduced(torch.tensor(numbers, dtype=torch.float64, device="cpu"), operation).tolist()


def over_peers(rows: torch.Tensor, weights: list[Weight], operation: object = SUM) -> torch.Tensor:
    """Reduces each weight's row over the ranks that hold that weight."""
    rows = rows.clone()
    for peers, numbers in by_peers(weights):
        rows[numbers] = reduced(rows[numbers], operation, peers)
    return rows
