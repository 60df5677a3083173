"""Norms and losses that several packages fuse."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def normed(values: Tensor, eps: float, dimensions: int = 1) -> Tensor:
    """By their root mean square, in fp32."""
    wide = values.float()
    return wide * torch.rsqrt(wide.square().mean(tuple(range(-dimensions, 0)), keepdim=True) + eps)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return (normed(x, epsilon, weight.dim()) * weight).to(x.dtype)


class FusedRMSNorm(torch.nn.Module):
    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float = 1e-5, elementwise_affine: bool = True, **_: Any
    ) -> None:
        super().__init__()
        self.eps = eps
        self.weight = torch.nn.Parameter(torch.ones(normalized_shape)) if elementwise_affine else None

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.ones_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return normed(x, self.eps).to(x.dtype) if self.weight is None else rms_norm(x, self.weight, self.eps)


def z_losses(logits: Tensor, target: Tensor, ignore_index: int, scale: float) -> Tensor:
    return scale * logits.logsumexp(-1).square() * (target != ignore_index)


class FlashCrossEntropyLoss(torch.nn.Module):
    def __init__(
        self,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        lse_square_scale: float = 0.0,
        inplace_backward: bool = False,
    ) -> None:
        super().__init__()
        self.ignore_index, self.reduction, self.label_smoothing = ignore_index, reduction, label_smoothing
        self.logit_scale, self.lse_square_scale = logit_scale, lse_square_scale

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        logits = input.float() * self.logit_scale
        losses = functional.cross_entropy(
            logits, target, ignore_index=self.ignore_index, reduction="none", label_smoothing=self.label_smoothing
        )
        losses = losses + z_losses(logits, target, self.ignore_index, self.lse_square_scale)
        if self.reduction == "none":
            return losses
        return losses.sum() / ((target != self.ignore_index).sum() if self.reduction == "mean" else 1)
