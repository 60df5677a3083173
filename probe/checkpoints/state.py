"""All that a checkpoint must bring back, in a form that is small and can be compared."""

from __future__ import annotations

from typing import Any

import torch

from ..engines.layout import Layout
from ..engines.protocol import Engine
from ..engines.weights import saved_buffers
from ..tensors import ranks
from ..tensors.views import checksum

GATHERED = "the gathered weight"


def state_of(engine: Engine, layout: Layout) -> dict[str, Any]:
    """Each part of this rank's state: numbers as they are, and tensors as checksums of all their bytes."""
    state = engine.checkpoints.counters()
    for name, value in (engine.scheduler.state_dict() if hasattr(engine.scheduler, "state_dict") else {}).items():
        if name in ("last_epoch", "last_batch_iteration"):
            state["the scheduler's step"] = value
    for master in layout.masters:
        state[f"the learning rate of group {master.group.number}"] = float(master.group.settings.get("lr", 0))
    for weight in layout.weights:
        state[f"the weight {weight.name}"] = _mark(weight.shard()[1])
        if weight.is_sharded and weight.stays_whole and weight.part() is not None:
            state[f"{GATHERED} {weight.name}"] = _mark(weight.parameter.data)
    if ranks.rank_in(layout.mesh.replicas) == 0:  # every replica gets the first one's
        state |= {f"the buffer {name}": _mark(buffer) for name, buffer in saved_buffers(engine.module).items()}
    for master in layout.masters:
        parts = {"master": master.values, **master.state}
        for piece in master.pieces:
            for key, value in parts.items():
                name = f"the optimizer's {key} of {piece.weight.name}"
                if torch.is_tensor(value) and value.shape == parts["master"].shape and key != "step":
                    state[name] = _mark(piece.of(value))
                elif isinstance(value, (int, float)) or (torch.is_tensor(value) and value.numel() == 1):
                    state[name] = float(value)
                elif torch.is_tensor(value):
                    state[name] = _mark(value)
    return state


def _mark(tensor: torch.Tensor) -> str:
    return f"{checksum(tensor):08x}"


def overwrite(module: torch.nn.Module, layout: Layout) -> None:
    """The new engine gets the same module, so nothing in it may be right until the checkpoint has made it so."""
    tensors = [weight.shard()[1] for weight in layout.weights] + list(saved_buffers(module).values())
    tensors += [part for weight in layout.weights if weight.is_sharded and (part := weight.part()) is not None]
    for tensor in tensors:
        if tensor.is_floating_point():
            tensor.detach().fill_(0.123)
    for master in layout.masters:
        master.group.optimizer.state.clear()
