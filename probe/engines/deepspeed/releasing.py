"""Frees the memory of an engine that has ended. `destroy()` leaves it its flat buffers, and a script holds on to it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

OWNERS = ("deepspeed.runtime.", "deepspeed.utils.tensor_fragment")


def release(native: Any) -> None:
    """Empties every tensor of the optimizer's. The module keeps its weights."""
    parameters = list(native.module.parameters())
    found = list(_tensors_in([native.optimizer, *(getattr(each, "_hp_mapping", None) for each in parameters)]))
    parameters += [tensor for tensor in found if isinstance(tensor, torch.nn.Parameter)]
    shards = [getattr(each, name, None) for each in parameters for name in ("ds_tensor", "ds_secondary_tensor")]
    kept = set(map(id, [*parameters, *shards, *native.module.buffers()]))
    for tensor in (*parameters, *found):
        with contextlib.suppress(RuntimeError):  # a sparse tensor or a subclass may refuse, and then stays
            if tensor.is_leaf:
                tensor.grad = None
            if id(tensor) not in kept and tensor.numel() > 1:
                tensor.data = tensor.new_empty(0)
    getattr(getattr(native, "basic_optimizer", None), "state", {}).clear()


def _tensors_in(pending: list[Any]) -> Iterator[torch.Tensor]:
    seen = {}
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            pending.append(value._base)
            yield value
        elif isinstance(value, (dict, list, tuple, set)):
            pending += value.values() if isinstance(value, dict) else value
        elif type(value).__module__.startswith(OWNERS) and not isinstance(value, torch.nn.Module):
            pending += getattr(value, "__dict__", {}).values()
