"""All that a checkpoint must bring back, in a form that is small and can be compared."""

from __future__ import annotations

from typing import Any

import torch

from .audit.engine_audit import loss_scale
from .audit.layout import Layout
from .audit.views import checksum

GATHERED = "the gathered weight"


def saved_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The buffers that a checkpoint holds."""
    return {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, part in module.named_modules()
        for name, buffer in part.named_buffers(recurse=False)
        if name not in part._non_persistent_buffers_set
    }


def state_of(engine: Any, layout: Layout) -> dict[str, Any]:
    """Each part of this rank's state: numbers as they are, and tensors as checksums of all their bytes."""
    state: dict[str, Any] = {
        "the step count": engine.global_steps,
        "the count of skipped steps": engine.skipped_steps,
        "the loss scale": loss_scale(engine),
    }
    for name, value in (engine.lr_scheduler.state_dict() if hasattr(engine.lr_scheduler, "state_dict") else {}).items():
        if name in ("last_epoch", "last_batch_iteration"):
            state["the scheduler's step"] = value
    for master in layout.masters:
        state[f"the learning rate of group {master.group}"] = float(master.settings.get("lr", 0))
    for weight in layout.weights:
        state[f"the weight {weight.name}"] = _mark(weight.shard()[1])
        if weight.whole() is not None and getattr(weight.parameter, "ds_persist", False):
            state[f"{GATHERED} {weight.name}"] = _mark(weight.parameter.data)
    if torch.distributed.get_rank() == 0:  # every rank gets rank 0's
        state |= {f"the buffer {name}": _mark(buffer) for name, buffer in saved_buffers(engine.module).items()}
    for master in layout.masters:
        for piece in master.pieces:
            for key, value in {"master": master.tensor, **master.state}.items():
                name = f"the optimizer's {key} of {piece.weight.name}"
                if torch.is_tensor(value) and value.shape == master.tensor.shape and key != "step":
                    state[name] = _mark(piece.of(value))
                elif isinstance(value, (int, float)) or (torch.is_tensor(value) and value.numel() == 1):
                    state[name] = float(value)
                elif torch.is_tensor(value):
                    state[name] = _mark(value)
    return state


def _mark(tensor: torch.Tensor) -> str:
    return f"{checksum(tensor):08x}"


def spoil(module: torch.nn.Module, layout: Layout) -> None:
    """The new engine gets the same module, so nothing in it may be right until the checkpoint has made it so."""
    tensors = [weight.shard()[1] for weight in layout.weights] + list(saved_buffers(module).values())
    tensors += [weight.parameter.data for weight in layout.weights if hasattr(weight.parameter, "ds_tensor")]
    for tensor in tensors:
        if tensor.is_floating_point():
            tensor.detach().fill_(0.123)
    for master in layout.masters:
        master.optimizer.state.clear()
