"""The package `apex`: its norms and optimizers."""

from __future__ import annotations

from typing import Any

import torch

from .layers import FusedRMSNorm


class FusedLayerNorm(torch.nn.LayerNorm):
    def __init__(self, normalized_shape: Any, eps: float = 1e-5, elementwise_affine: bool = True, **_: Any) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)


def fused_adam(
    params: Any,
    lr: float = 1e-3,
    bias_correction: bool = True,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    adam_w_mode: bool = True,
    weight_decay: float = 0.0,
    **_: Any,
) -> torch.optim.Optimizer:
    if not bias_correction:
        raise NotImplementedError("zeromatrix has no substitute for apex's FusedAdam without bias correction")
    return (torch.optim.AdamW if adam_w_mode else torch.optim.Adam)(params, lr, betas, eps, weight_decay)


class FusedAdam(torch.optim.AdamW):
    """A class, as libraries ask whether an optimizer is one."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return fused_adam(*args, **kwargs)


_NORMS = {
    **dict.fromkeys(("FusedLayerNorm", "MixedFusedLayerNorm"), FusedLayerNorm),
    **dict.fromkeys(("FusedRMSNorm", "MixedFusedRMSNorm"), FusedRMSNorm),
}
MODULES = {
    "apex.normalization": _NORMS,
    "apex.normalization.fused_layer_norm": _NORMS,
    "apex.optimizers": {"FusedAdam": FusedAdam, "FusedSGD": torch.optim.SGD},
}
