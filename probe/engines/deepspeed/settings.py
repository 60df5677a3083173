"""The settings that an engine really uses, with the defaults of its release filled in."""

from __future__ import annotations

import enum
import json
from collections.abc import Iterator
from typing import Any

import torch

# DeepSpeed's own name for a part of its config, and the key that sets it.
SECTIONS = {
    "zero_config": "zero_optimization",
    "bfloat16_config": "bf16",
    "float16_config": "fp16",
    "compile_config": "compile",
    "activation_checkpointing_config": "activation_checkpointing",
}
KEYS = {
    "grad_accum_dtype": "data_types.grad_accum_dtype",
    "bfloat16_enabled": "bf16.enabled",
    "fp16_enabled": "fp16.enabled",
}
NOT_SETTINGS = ("global_rank", "world_size")


def settings_of(engine: Any) -> dict[str, str]:
    found: dict[str, Any] = {}
    for name, value in vars(engine._config).items():
        if name in SECTIONS:
            found.update(_fields(SECTIONS[name], value))
        elif not name.startswith("_") and name not in NOT_SETTINGS:
            found[KEYS.get(name, name)] = value
    optimizer = engine.basic_optimizer
    found["the optimizer"] = type(optimizer).__name__
    found["the scheduler"] = type(engine.lr_scheduler).__name__ if engine.lr_scheduler else None
    return {key: text for key, value in found.items() if (text := _as_json(value)) not in ("", "[]")}


def _fields(prefix: str, section: Any) -> Iterator[tuple[str, Any]]:
    described = getattr(type(section), "model_fields", None) or getattr(type(section), "__fields__", {})
    for name, value in getattr(section, "__dict__", {}).items():
        key = f"{prefix}.{getattr(described.get(name), 'alias', None) or name}"
        if hasattr(value, "__fields_set__") or hasattr(type(value), "model_fields"):
            yield from _fields(key, value)
        else:
            yield key, value


def _as_json(value: Any) -> str:
    """A plain value as JSON. Anything else gives nothing, and so does a path, which differs from run to run."""
    if isinstance(value, enum.Enum):
        value = value.value
    elif isinstance(value, torch.dtype):
        value = str(value)
    members = value if isinstance(value, (list, tuple)) else [value]
    plain = all(each is None or (isinstance(each, (int, float, str)) and "/" not in str(each)) for each in members)
    return json.dumps(value) if plain else ""


def loss_scale(engine: Any) -> float:
    wrapper = engine.optimizer
    scaler = getattr(engine, "torch_autocast_z0_gradscaler", None) or getattr(
        wrapper, "torch_autocast_gradscaler", None
    )
    if scaler:
        return float(scaler.get_scale())
    if getattr(wrapper, "custom_loss_scaler", False):
        return float(wrapper.external_loss_scale)
    return float(getattr(getattr(wrapper, "loss_scale_config", wrapper), "cur_scale", 1.0))
