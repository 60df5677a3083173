"""Liger's Triton kernels. Its patches of the models, which call them, stay as they are."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
from types import SimpleNamespace
from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import functional

from .layers import normed, z_losses

# Each substitute gets the arguments by the names that the installed release gives them.
Given = SimpleNamespace


def _rms_norm(given: Given) -> Tensor:
    values = normed(given.X, given.eps)
    if given.W is None:
        return values.to(given.X.dtype)
    if given.casting_mode == "gemma":
        return (values * (given.offset + given.W.float())).to(given.X.dtype)
    return (values.to(given.X.dtype) * (given.offset + given.W)).to(given.X.dtype)


def _layer_norm(given: Given) -> Tensor:
    bias = None if given.B is None else given.B.float()
    return functional.layer_norm(given.X.float(), given.W.shape, given.W.float(), bias, given.eps).to(given.X.dtype)


def _turned(values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The kernel reads only the first half of the angles, as the second repeats it."""
    cos, sin = (angle[:, None, :, : angle.shape[-1] // 2] for angle in (cos, sin))
    first, second, rest = values.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(values.dtype)


def _rope(given: Given) -> tuple[Tensor, Tensor]:
    return _turned(given.q, given.cos, given.sin), _turned(given.k, given.cos, given.sin)


def _multimodal_rope(given: Given) -> tuple[Tensor, Tensor]:
    """Each section of a head takes its angle from the time, the height or the width."""
    cos, sin = (
        torch.cat([part[at % 3] for at, part in enumerate(angles.split(list(given.mrope_section) * 2, -1))], -1)
        for angles in (given.cos, given.sin)
    )
    return _turned(given.q, cos, sin), _turned(given.k, cos, sin)


def _silu_mul(given: Given) -> Tensor:
    gate = functional.silu(given.a.float() * getattr(given, "gate_multiplier", 1)).to(given.b.dtype)
    return gate * given.b * getattr(given, "down_multiplier", 1)


def _gelu_mul(given: Given) -> Tensor:
    return functional.gelu(given.a, approximate="tanh") * given.b


def _cross_entropy(logits: Tensor, class_weights: Tensor | None, given: Given) -> tuple[Tensor | None, ...]:
    options, target, logits = vars(given), given.target, logits.float()
    if given.softcap:
        logits = given.softcap * torch.tanh(logits / given.softcap)
    counts = target != given.ignore_index
    losses = functional.cross_entropy(
        logits,
        target,
        class_weights,
        ignore_index=given.ignore_index,
        reduction="none",
        label_smoothing=given.label_smoothing,
    )
    z_loss = z_losses(logits, target, given.ignore_index, given.lse_square_scale)
    if options.get("use_token_scaling"):
        chances = logits.detach().softmax(-1).gather(-1, (target * counts)[:, None])[:, 0]
        losses, z_loss = losses * chances, z_loss * chances
    count = counts.sum().clamp(min=1)
    if given.reduction == "mean":
        losses = losses / (count if class_weights is None else class_weights[target[counts]].sum())
        z_loss = z_loss / count
    predicted = logits.argmax(-1)
    is_right = (predicted == target).float()
    if given.reduction != "none":
        losses, z_loss, is_right = losses.sum(), z_loss.sum(), is_right.sum() / count
    # A release returns one value for each of these options that it has.
    extras = {
        "return_z_loss": z_loss,
        "return_token_accuracy": is_right,
        "return_predicted_tokens": predicted.masked_fill(~counts, -1),
    }
    return (losses + z_loss, *(value if options[name] else None for name, value in extras.items() if name in options))


def _of_logits(given: Given) -> tuple[Tensor | None, ...]:
    return _cross_entropy(given._input, given.weight, given)


def _of_hidden_states(given: Given) -> tuple[Tensor | None, ...]:
    return _cross_entropy(functional.linear(given._input, given.weight, given.bias), given.ce_weight, given)


# By the module of liger_kernel.ops and the name of its autograd function.
SUBSTITUTES: dict[tuple[str, str], Callable[[Given], Any]] = {
    ("rms_norm", "LigerRMSNormFunction"): _rms_norm,
    ("layer_norm", "LigerLayerNormFunction"): _layer_norm,
    ("rope", "LigerRopeFunction"): _rope,
    ("qwen2vl_mrope", "LigerQwen2VLMRopeFunction"): _multimodal_rope,
    ("swiglu", "LigerSiLUMulFunction"): _silu_mul,
    ("geglu", "LigerGELUMulFunction"): _gelu_mul,
    ("cross_entropy", "LigerCrossEntropyFunction"): _of_logits,
    ("fused_linear_cross_entropy", "LigerFusedLinearCrossEntropyFunction"): _of_hidden_states,
}


def replace(operations: Any) -> None:
    for (module, name), substitute in SUBSTITUTES.items():
        if importlib.util.find_spec(f"{operations.__name__}.{module}"):
            function = getattr(importlib.import_module(f"{operations.__name__}.{module}"), name)
            function.apply = staticmethod(functools.partial(_applied, substitute, inspect.signature(function.forward)))


def _applied(substitute: Callable[[Given], Any], signature: inspect.Signature, *args: Any) -> Any:
    given = signature.bind(None, *args)
    given.apply_defaults()
    return substitute(Given(**given.arguments))
