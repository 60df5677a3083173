"""The optimizer and the scheduler that a DeepSpeed config names, made of torch's own."""

from __future__ import annotations

import math
from typing import Any

import torch

from ...base.stops import NotMeasured

# They choose one of DeepSpeed's kernels.
KERNEL_OPTIONS = ("torch_adam", "adam_w_mode", "fp32_optimizer_states")
SCHEDULERS = ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR")


def optimizer_of(section: dict[str, Any], weights: list[torch.nn.Parameter]) -> Any:
    name, given = str(section.get("type")), section.get("params", {})
    options = {key: value for key, value in given.items() if key not in KERNEL_OPTIONS}
    if name.lower() in ("adam", "adamw"):
        name = "AdamW" if name.lower() == "adamw" or given.get("adam_w_mode", True) else "Adam"
        options = options if given.get("torch_adam") else {"weight_decay": 0.0, **options}
    kind = {key.lower(): value for key, value in vars(torch.optim).items() if isinstance(value, type)}.get(name.lower())
    if kind is None:
        raise NotMeasured(f"torch has no optimizer {name}, which the ds_config names; try Adam, AdamW or SGD")
    return kind(weights, **options)


def scheduler_of(section: dict[str, Any] | None, optimizer: Any) -> Any:
    if not section:
        return None
    name, given = section.get("type"), section.get("params", {})
    if name not in SCHEDULERS:
        kind = getattr(torch.optim.lr_scheduler, str(name), None)
        if kind is None:
            raise NotMeasured(f"without DeepSpeed there is no scheduler {name}; try {', '.join(SCHEDULERS)}")
        return kind(optimizer, **given)
    (group,) = optimizer.param_groups
    if name == "WarmupCosineLR":
        low, high = given.get("warmup_min_ratio", 0.0) * group["lr"], group["lr"]
    else:
        low, high = (
            given.get("warmup_min_lr", 0.0),
            given.get("warmup_max_lr", group["lr"] if name == "WarmupLR" else 1e-3),
        )
    group["lr"] = 1.0  # so that the factor is the rate
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda taken: _rate(name, given, low, high, taken - 1))


def _rate(name: str, given: dict[str, Any], low: float, high: float, step: int) -> float:
    """DeepSpeed counts from -1."""
    warm_up = max(2, given.get("warmup_num_steps", 1000))
    if step < 0:
        return 0.0 if name == "WarmupCosineLR" else low
    if step < warm_up:
        is_linear = given.get("warmup_type") == "linear"
        return low + (high - low) * (step / warm_up if is_linear else math.log(step + 1, warm_up))
    if name == "WarmupLR":
        return high
    length = max(1, given["total_num_steps"] - warm_up)
    if name == "WarmupDecayLR":
        return low + (high - low) * max(0.0, (given["total_num_steps"] - step) / length)
    floor, done = given.get("cos_min_ratio", 1e-4), min(1.0, (step - warm_up + 1) / length)
    return high * (floor + (1 - floor) * (1 + math.cos(math.pi * done)) / 2)
