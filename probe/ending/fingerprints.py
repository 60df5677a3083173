"""Knows a weight again in a file, under any name and in any dtype."""

from __future__ import annotations

import torch

from ..tensors.views import checksum, sample_positions


def sampled(tensor: torch.Tensor) -> torch.Tensor:
    """The coordinates that the audit follows too."""
    return tensor.detach().reshape(-1)[sample_positions(tensor.numel()).to(tensor.device)].float().cpu()


def fingerprint(values: torch.Tensor) -> int:
    """Rounded to bf16, so that a weight and its cast have the same. Adding 0 turns -0 into 0."""
    return checksum(values.bfloat16() + 0)


def fingerprints(values: torch.Tensor) -> set[int]:
    """All that these values may have in a file. By way of fp16 they round otherwise."""
    return {fingerprint(values), fingerprint(values.half())}


def is_whole(tensor: object) -> bool:
    """Whether it is a tensor of floats that can be read, and no shard, placeholder or quantized form."""
    if not isinstance(tensor, torch.Tensor) or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return tensor.is_floating_point() and tensor.layout == torch.strided and bool(tensor.numel()) and not tensor.is_meta
