"""A fault of gloo in some releases of torch, which FSDP2 meets on a CPU and never on a GPU."""

from __future__ import annotations

import functools

import torch
from torch import distributed

from ... import device

FAULT = "in this release of torch, gloo adds the ranks' gradients up where FSDP2 asks for their mean"


@functools.cache
def adds_for_a_mean() -> bool:
    """Every rank must call it."""
    if not device.is_cpu() or distributed.get_world_size() == 1:
        return False
    mean, ones = torch.zeros(1, device="cpu"), torch.ones(distributed.get_world_size(), device="cpu")
    try:
        distributed.reduce_scatter_tensor(mean, ones, distributed.ReduceOp.AVG)
    except RuntimeError:  # a release that refuses a mean gives no wrong one
        return False
    return float(mean) > 1
