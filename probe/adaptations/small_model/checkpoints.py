"""Writes a small copy as a checkpoint like the real one, so that the script's loading is still tested."""

from __future__ import annotations

import importlib
import json
import shutil
from pathlib import Path
from typing import Any

import torch

from . import configs
from .sources import CONFIG, Source

GENERATION_CONFIG = "generation_config.json"
# How far a tensor that starts as one value is moved from it.
SPREAD = 0.1
# Below this share of known names, the real checkpoint names its tensors in a way that the copy can't follow.
LEAST_MATCHED = 0.9


def write(model: Any, source: Source, changes: dict[str, Any], folder: Path) -> None:
    written = json.loads(source.config_text)
    _leave_the_defaults(model)
    dtype = getattr(torch, str(written.get("dtype") or written.get("torch_dtype")), torch.float32)
    torch.nn.Module.to(model, dtype).save_pretrained(folder)
    (file,) = folder.glob("*.safetensors")
    _name_as_the_real_one(file, source.shards(file.name), getattr(model, "base_model_prefix", ""))
    values = configs.changed(written, changes)
    if hasattr(model.config, "to_dict"):
        values = configs.with_derived_sizes(values, model.config.to_dict())
    (folder / CONFIG).write_text(json.dumps(values, indent=1), encoding="utf-8")
    (folder / GENERATION_CONFIG).unlink(missing_ok=True)
    if generation := source.file(GENERATION_CONFIG):
        shutil.copyfile(generation, folder / GENERATION_CONFIG)


def _leave_the_defaults(model: torch.nn.Module) -> None:
    """A norm or a buffer with its default value would look right even if it were never loaded."""
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.numel() and tensor.min() == tensor.max():
            away = SPREAD * (0.5 + torch.rand_like(tensor))
            tensor.copy_(tensor * (1 - 2 * away) if tensor.any() else away * torch.randn_like(tensor).sign() / 4)


def _name_as_the_real_one(file: Path, shards: dict[str, str], prefix: str) -> None:
    """With its names, in its shards, and without what it lacks."""
    safetensors = importlib.import_module("safetensors.torch")
    tensors = safetensors.load(file.read_bytes())
    names = {name: real for name in tensors if (real := _real_name(name, shards, prefix))}
    if len(names) < LEAST_MATCHED * len(tensors):
        return
    file.unlink()
    files = {real: Path(shards[real]).name for real in names.values()}
    for shard in set(files.values()):
        inside = {real: tensors[name] for name, real in names.items() if files[real] == shard}
        safetensors.save_file(inside, file.with_name(shard), metadata={"format": "pt"})
    if not file.exists():
        size = sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())
        index = {"metadata": {"total_size": size}, "weight_map": files}
        file.with_name(f"{file.name}.index.json").write_text(json.dumps(index), encoding="utf-8")


def _real_name(name: str, real_names: dict[str, str], prefix: str) -> str:
    """Older checkpoints lack the base model's prefix, or have other words for a norm's weights."""
    older = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
    forms = [form for one in (name, older) for form in (one, one.removeprefix(f"{prefix}."), f"{prefix}.{one}")]
    return next((form for form in forms if form in real_names), "")
