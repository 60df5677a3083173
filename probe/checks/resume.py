"""Does a new engine that loads a checkpoint get the whole state that was saved?"""

from __future__ import annotations

import gc
import shutil
import traceback
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator

from ..audit.engine_audit import loss_scale
from ..audit.layout import Layout
from ..audit.views import checksum
from ..checkpoint import lack_of_room, sizes
from ..protocol import Outcome
from ..stops import blaming_the_stack, describe
from ..training import Training
from ..wording import some


def run(training: Training) -> Outcome:
    audit, checkpoint = training.audit, training.checkpoint
    if audit.layout is None or checkpoint.why_not():
        return Outcome("skipped", detail=audit.unknown or checkpoint.why_not())
    if reason := _lack_of_room(training, audit.layout):
        return Outcome("skipped", detail=reason)
    saved = _state(audit.engine, audit.layout)
    folder = checkpoint.save()
    with blaming_the_stack():
        audit.destroy_engine()
    _spoil(audit.engine.module, audit.layout)
    gc.collect()
    try:
        engine = training.blueprint.start()
    except Exception as error:  # the first one started, so this is about the used module, and no fault of the stack
        traceback.print_exc()
        return Outcome("skipped", detail=f"a second engine can't be started on this model: {describe(error)}")
    with blaming_the_stack():
        found = engine.load_checkpoint(folder)[0]
    loaded = _state(engine, Layout(engine))
    with blaming_the_stack():
        engine.destroy()
    torch.distributed.barrier()
    shutil.rmtree(folder, ignore_errors=True)

    wrong = [name for name, value in saved.items() if loaded.get(name) != value]
    if not wrong:
        return Outcome("passed", 0, 0)
    described = [
        name if isinstance(saved[name], bytes) else f"{name} ({loaded.get(name)} in place of {saved[name]})"
        for name in wrong
    ]
    lead = "a new engine that loads the checkpoint" if found else "a new engine finds no checkpoint, and"
    detail = f"{lead} of step {len(audit.trajectory)} differs in {len(wrong)} of {len(saved)} parts: {some(described)}"
    return Outcome("failed", len(wrong), 0, detail)


def _lack_of_room(training: Training, layout: Layout) -> str:
    """Every rank reads the file of the module's weights, and the new engine gets state of its own."""
    needs, ranks = sizes(layout), training.job.ranks
    on_device = get_accelerator()._name != "cpu" and any(
        master.tensor.device.type != "cpu" for master in layout.masters
    )
    read = needs.optimizer + needs.module * (1 if training.job.stage == 3 else ranks)
    return lack_of_room(
        training.reporter.folder,
        disk=0 if training.checkpoint.saved else needs.module + needs.optimizer,
        host=read + (0 if on_device else needs.optimizer),
        device=needs.optimizer / ranks if on_device else 0,
    )


def _buffers(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Those that a checkpoint holds."""
    return {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, part in module.named_modules()
        for name, buffer in part.named_buffers(recurse=False)
        if name not in part._non_persistent_buffers_set
    }


def _state(engine: Any, layout: Layout) -> dict[str, Any]:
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
            state[f"the gathered weight {weight.name}"] = _mark(weight.parameter.data)
    if torch.distributed.get_rank() == 0:  # every rank gets rank 0's
        state |= {f"the buffer {name}": _mark(buffer) for name, buffer in _buffers(engine.module).items()}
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


def _mark(tensor: torch.Tensor) -> bytes:
    return checksum(tensor).to_bytes(4, "big")


def _spoil(module: torch.nn.Module, layout: Layout) -> None:
    """The new engine gets the same module, so nothing in it may be right until the checkpoint has made it so."""
    tensors = [weight.shard()[1] for weight in layout.weights] + list(_buffers(module).values())
    tensors += [weight.parameter.data for weight in layout.weights if hasattr(weight.parameter, "ds_tensor")]
    for tensor in tensors:
        if tensor.is_floating_point():
            tensor.detach().fill_(0.123)
    for master in layout.masters:
        master.optimizer.state.clear()
