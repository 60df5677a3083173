"""The marks of the weights and buffers with which the first step begins."""

from __future__ import annotations

import math

import torch

from zeromatrix.protocol.trace import TensorInfo

from .. import device
from ..engines.layout import Layout, RowGroups
from ..engines.weights import saved_buffers
from ..tensors.views import stored
from .sketches import dtype_name, marks, sums_of


def first_marks(layout: Layout, module: torch.nn.Module, with_buffers: bool) -> tuple[list[TensorInfo], torch.Tensor]:
    """Every rank must call it."""
    tensors, rows, groups = [], [], []
    for weight in layout.weights:
        start, shard = weight.shard()
        tensors.append(TensorInfo(weight.name, list(weight.shape), dtype_name(shard.dtype), False, weight.optimized))
        rows.append(sums_of(shard.detach().reshape(-1), start, weight.add_fold).to(device.current()))
        groups.append((weight.partitioned_over if weight.is_sharded else None, weight.split and weight.split.among))
    for name, buffer in saved_buffers(module).items() if with_buffers else ():
        if buffer.layout == torch.strided and not buffer.is_complex():
            tensors.append(TensorInfo(name, list(buffer.shape), dtype_name(buffer.dtype), is_buffer=True))
            rows.append(sums_of(stored(buffer).detach().reshape(-1)).to(device.current()))
            groups.append((None, None))
    sums = torch.stack(rows)
    for kind in zip(*groups):
        RowGroups(kind).reduce(sums)
    return tensors, marks(sums.cpu(), [math.prod(each.shape) for each in tensors])
