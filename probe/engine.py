"""Starts a DeepSpeed engine for a workload."""

from __future__ import annotations

import copy
from typing import Any

import deepspeed
import torch


def start(model: torch.nn.Module, config: dict[str, Any], backend: str | None, optimizer: Any = None) -> Any:
    """`backend=None` leaves the engine uncompiled."""
    engine = deepspeed.initialize(
        model=model, model_parameters=list(trainable(model).values()), optimizer=optimizer, config=copy.deepcopy(config)
    )[0]
    if backend is not None:
        engine.compile(backend=backend)
    return engine


def trainable(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
