"""Turns dropout off without eval(), in which older ZeRO-3 refuses a backward pass."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional

FUNCTIONS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


def without_dropout(model: torch.nn.Module) -> torch.nn.Module:
    """Zeroes the rates that modules keep as attributes and hand to fused kernels."""
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if "drop" in name and isinstance(value, float):
                setattr(module, name, 0.0)
    return model


def _unchanged(input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return input


@contextlib.contextmanager
def functional_dropout_off() -> Iterator[None]:
    """Covers nn.Dropout and its kin, and rates written into a forward()."""
    originals = {name: getattr(functional, name) for name in FUNCTIONS}
    vars(functional).update(dict.fromkeys(FUNCTIONS, _unchanged))
    try:
        yield
    finally:
        vars(functional).update(originals)
