"""Reads a model's dropout rates, and turns dropout off without eval(), in which older ZeRO-3 refuses to go backward."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any, Callable

import torch
import torch._dynamo
from torch.nn import functional

FUNCTIONS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
# Their kernels take a rate, and call none of torch's functions for it.
FUSED_ATTENTION = ("flash_attn", "flash_attn_interface", "xformers")
# How often each rate was asked for, outside compiled code.
asked: Counter[float] = Counter()


def _rates(module: torch.nn.Module) -> dict[str, float]:
    is_dropout = isinstance(module, torch.nn.modules.dropout._DropoutNd) or "Stochastic" in type(module).__name__
    return {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, float) and ("drop" in name or (is_dropout and name == "p"))
    }


def module_settings(model: torch.nn.Module) -> dict[str, dict[str, Any]]:
    """Each module's rates, and its training mode where that makes a difference."""
    found = {}
    for name, module in model.named_modules():
        own: dict[str, Any] = {"dropout" if key == "p" else key: rate for key, rate in _rates(module).items()}
        if any(own.values()) or getattr(module, "track_running_stats", False):
            own["training"] = module.training
        if own:
            found[name] = own
    return found


def without_dropout(model: torch.nn.Module, everywhere: bool = True) -> torch.nn.Module:
    """Zeroes the rates that modules keep. If not `everywhere`, those for torch's functions stay to be counted."""
    everywhere = everywhere or any(name in sys.modules for name in FUSED_ATTENTION)
    for module in model.modules():
        draws_itself = isinstance(module, torch.nn.RNNBase) or any(
            word in type(module).__name__ for word in ("DropPath", "Stochastic")
        )
        for name in _rates(module):
            if everywhere or draws_itself or "layer" in name or "path" in name:
                setattr(module, name, 0.0)
    return model


def _note(rate: float) -> None:
    if not torch._dynamo.is_compiling() and rate:
        asked[float(rate)] += 1


def _unchanged(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
    if training:
        _note(p)
    return input


def _attending(attend: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def attention(
        query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0.0, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        _note(dropout_p)
        return attend(query, key, value, attn_mask, 0.0, *args, **kwargs)

    return attention


def turn_functional_dropout_off() -> None:
    """Covers nn.Dropout and its kin, attention, and rates written into a forward()."""
    attention = _attending(functional.scaled_dot_product_attention)
    vars(functional).update(dict.fromkeys(FUNCTIONS, _unchanged), scaled_dot_product_attention=attention)


@contextlib.contextmanager
def functional_dropout_off() -> Iterator[None]:
    originals = {name: getattr(functional, name) for name in (*FUNCTIONS, "scaled_dot_product_attention")}
    turn_functional_dropout_off()
    try:
        yield
    finally:
        vars(functional).update(originals)
