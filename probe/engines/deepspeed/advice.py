"""What a user should know about an engine that has just started, though it fails no check."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ...base.wording import some


def on(engine: Any, fp32_buffers: set[str]) -> Iterator[str]:
    rounded = {
        name: buffer.dtype
        for name, buffer in engine.module.named_buffers()
        if name in fp32_buffers and buffer.dtype != torch.float32
    }
    if rounded:
        dtype = str(next(iter(rounded.values()))).removeprefix("torch.")
        yield f"this DeepSpeed rounds the model's fp32 buffers to {dtype}: {some(list(rounded))}"
    weights = list(engine.module.parameters())
    if engine.zero_optimization_stage() == 3 and all(getattr(weight, "ds_persist", False) for weight in weights):
        yield (
            "every weight is persistent at ZeRO-3, so none is released and fetched again: "
            "lower stage3_param_persistence_threshold to test that"
        )
