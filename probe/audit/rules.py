"""The update rules of the optimizers that the audit knows, in torch's and DeepSpeed's forms."""

from __future__ import annotations

import functools
import inspect
import math
from dataclasses import dataclass, field
from typing import Any, Callable

import torch

from .. import device
from .masters import Snapshot


@dataclass(frozen=True)
class Prediction:
    values: torch.Tensor
    state: dict[str, torch.Tensor]
    # The coordinates at which rounding may decide the direction.
    undecided: torch.Tensor | None = field(default=None)


# From the snapshot before the step, the gradient and the group's settings, each outcome that is right.
Rule = Callable[[Snapshot, torch.Tensor, dict[str, Any]], list[Prediction]]


def _decayed(before: Snapshot, gradient: torch.Tensor, settings: dict[str, Any]) -> torch.Tensor:
    return gradient + settings.get("weight_decay", 0) * before.values


def _step_number(before: Snapshot, settings: dict[str, Any]) -> float:
    return before.state.get("step", settings.get("step", 0)) + 1


def _sgd(before: Snapshot, gradient: torch.Tensor, settings: dict[str, Any]) -> list[Prediction]:
    direction, state = _decayed(before, gradient, settings), {}
    if momentum := settings["momentum"]:
        kept = before.state.get("momentum_buffer")
        buffer = direction if kept is None else momentum * kept + (1 - settings["dampening"]) * direction
        direction = direction + momentum * buffer if settings["nesterov"] else buffer
        state["momentum_buffer"] = buffer
    return [Prediction(before.values - settings["lr"] * direction, state)]


def _adam(
    before: Snapshot, gradient: torch.Tensor, settings: dict[str, Any], decoupled: bool, fused: bool = False
) -> list[Prediction]:
    (first, second), values = map(float, settings["betas"]), before.values
    if settings.get("decoupled_weight_decay") or decoupled:
        values = values * (1 - settings["lr"] * settings["weight_decay"])
    else:
        gradient = _decayed(before, gradient, settings)
    mean = (gradient * (1 - first)).add_(before.state.get("exp_avg", 0), alpha=first)
    square = gradient.square().mul_(1 - second).add_(before.state.get("exp_avg_sq", 0), alpha=second)
    state = {"exp_avg": mean, "exp_avg_sq": square}
    if settings.get("amsgrad"):
        square = state["max_exp_avg_sq"] = square.clamp(min=before.state.get("max_exp_avg_sq", 0))
    rate, root, eps = settings["lr"], square.sqrt(), settings["eps"]
    if settings.get("bias_correction", True):
        step = _step_number(before, settings)
        correction = math.sqrt(1 - second**step)
        if fused and device.kind() == "hpu":  # Gaudi's kernel adds eps before the bias is corrected
            eps /= correction
        rate, root = rate / (1 - first**step), root.div_(correction)
    return [Prediction(values.addcdiv(mean, root.add_(eps), value=-rate), state)]


def _adagrad(before: Snapshot, gradient: torch.Tensor, settings: dict[str, Any], key: str) -> list[Prediction]:
    decayed = _decayed(before, gradient, settings)
    total = before.state.get(key, settings.get("initial_accumulator_value", 0)) + decayed.square()
    rate = settings["lr"] / (1 + (_step_number(before, settings) - 1) * settings.get("lr_decay", 0))
    # Older releases of DeepSpeed's kernel add the weight decay to the sum alone.
    directions = [decayed] if key == "sum" else [decayed, gradient]
    return [
        Prediction(before.values - rate * direction / (total.sqrt() + settings["eps"]), {key: total})
        for direction in directions
    ]


def _lion(before: Snapshot, gradient: torch.Tensor, settings: dict[str, Any]) -> list[Prediction]:
    (first, second), mean = settings["betas"], before.state.get("exp_avg", 0)
    blend = first * mean + (1 - first) * gradient
    values = before.values * (1 - settings["lr"] * settings["weight_decay"]) - settings["lr"] * blend.sign()
    undecided = blend.abs() <= 1e-5 * gradient.abs()
    return [Prediction(values, {"exp_avg": second * mean + (1 - second) * gradient}, undecided)]


def rule_of(optimizer: Any) -> Rule | None:
    """A subclass has its parent's rule only while it has its parent's `step`."""
    rules: dict[str, Rule] = {
        "torch.SGD": _sgd,
        "torch.Adam": functools.partial(_adam, decoupled=False),
        "torch.AdamW": functools.partial(_adam, decoupled=True),
        "torch.Adagrad": functools.partial(_adagrad, key="sum"),
        "deepspeed.FusedAdam": functools.partial(_adam, decoupled=getattr(optimizer, "adam_w_mode", True), fused=True),
        "deepspeed.DeepSpeedCPUAdam": functools.partial(_adam, decoupled=getattr(optimizer, "adam_w_mode", True)),
        "deepspeed.DeepSpeedCPUAdagrad": functools.partial(_adagrad, key="exp_avg_sq"),
        "deepspeed.FusedLion": _lion,
        "deepspeed.DeepSpeedCPULion": _lion,
    }
    own: Any = type(optimizer)
    for kind in own.__mro__:
        if rule := rules.get(f"{kind.__module__.partition('.')[0]}.{kind.__name__}"):
            return rule if inspect.unwrap(own.step) is inspect.unwrap(kind.step) else None
    return None


def decouples_decay(optimizer: Any, settings: dict[str, Any]) -> bool | None:
    """Whether an Adam decays as AdamW does; None for another optimizer."""
    by_class = getattr(rule_of(optimizer), "keywords", {}).get("decoupled")
    return None if by_class is None else bool(by_class or settings.get("decoupled_weight_decay"))
