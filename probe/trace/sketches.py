"""A few numbers that stand for a tensor. Two tensors lie about as far apart as their sketches."""

from __future__ import annotations

import functools
import math
from typing import Callable

import torch

from zeromatrix.protocol.trace import FOLD_WIDTH, FREQUENCIES

from ..tensors.views import CHUNK, add_fold

# Their copy in fp64 stays in the processor's cache.
ROWS_AT_ONCE = 64


@functools.cache
def _waves() -> torch.Tensor:
    steps = torch.arange(FOLD_WIDTH, device="cpu")[:, None] * torch.tensor(FREQUENCIES, device="cpu") % FOLD_WIDTH
    angles = steps.double() * (2 * math.pi / FOLD_WIDTH)
    return torch.cat([angles.cos(), angles.sin()], dim=1) / math.sqrt(len(FREQUENCIES))


def sketches(rows: torch.Tensor) -> torch.Tensor:
    """Of each row on the host: a fold, or fewer values than one has."""
    # Neither autocast nor `set_float32_matmul_precision` rounds a product in fp64.
    waves = _waves()[: rows.shape[-1]]
    return torch.cat([portion.double() @ waves for portion in rows.split(ROWS_AT_ONCE)]).float()


def fold_of(tensor: torch.Tensor) -> torch.Tensor:
    sums = torch.zeros(FOLD_WIDTH, dtype=torch.float32, device=tensor.device)
    add_fold(sums, tensor.detach().reshape(-1))
    return sums


def sums_of(flat: torch.Tensor, start: int = 0, fold: Callable[..., None] = add_fold) -> torch.Tensor:
    """The fold of a stretch of a tensor, and then the sums of its squares and of its absolute values."""
    sums = torch.zeros(FOLD_WIDTH + 2, dtype=torch.float32, device=flat.device)
    for at in range(0, flat.numel(), 16 * CHUNK):
        chunk = flat[at : at + 16 * CHUNK].to(torch.float32, copy=True).nan_to_num_(1e9, 1e9, -1e9).clamp_(-1e9, 1e9)
        fold(sums[:FOLD_WIDTH], chunk, start + at)
        sums[-1:].add_(chunk.abs_().sum())
        sums[-2:-1].add_(chunk.square_().sum())
    return sums


def marks(sums: torch.Tensor, sizes: list[int]) -> torch.Tensor:
    """From a row of `sums_of` for each whole tensor, on the host."""
    counts = torch.tensor(sizes, dtype=torch.float32, device="cpu").clamp(min=1)
    folds = sums[:, :FOLD_WIDTH]
    moments = [folds.sum(1) / counts, (sums[:, -2] / counts).sqrt(), sums[:, -1] / counts]
    return torch.cat([sketches(folds), torch.stack(moments, dim=1)], dim=1)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
