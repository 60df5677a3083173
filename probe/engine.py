"""Starts a DeepSpeed engine for a workload."""

from __future__ import annotations

import copy
from typing import Any

import deepspeed
import torch

from zeromatrix.protocol.jobs import NO_BACKEND


def sized_for(model: torch.nn.Module, config: dict[str, Any], keys: list[str]) -> dict[str, Any]:
    """Fills in those keys from the model's hidden size, as Trainer does. Without one they keep DeepSpeed's defaults."""
    own = getattr(model, "config", None)
    stated = [
        getattr(part, "hidden_size", None) or max(getattr(part, "hidden_sizes", None) or [0])
        for part in (own, getattr(own, "text_config", None))
    ]
    hidden = next(filter(None, stated), None)
    if hidden is None:
        return config
    sizes = {
        "reduce_bucket_size": hidden * hidden,
        "stage3_prefetch_bucket_size": int(0.9 * hidden * hidden),
        "stage3_param_persistence_threshold": 10 * hidden,
    }
    return {**config, "zero_optimization": {**config["zero_optimization"], **{key: sizes[key] for key in keys}}}


def start(model: torch.nn.Module, config: dict[str, Any], backend: str, optimizer: Any = None) -> Any:
    engine = deepspeed.initialize(
        model=model, model_parameters=list(trainable(model).values()), optimizer=optimizer, config=copy.deepcopy(config)
    )[0]
    if backend != NO_BACKEND:
        engine.compile(backend=backend)
    return engine


def trainable(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
