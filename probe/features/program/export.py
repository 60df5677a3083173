"""The forms in which DeepSpeed hands out trained weights."""

from __future__ import annotations

import importlib.util
import inspect
import sys
import types
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from deepspeed.utils import zero_to_fp32

from ..recipe import Recipe


def split_in_two(state: dict[str, torch.Tensor], filename_pattern: str, max_shard_size: str) -> Any:
    """Stands in for huggingface_hub, which DeepSpeed asks only which tensor goes into which file."""
    files = {name: filename_pattern.format(suffix=f"-{index % 2}") for index, name in enumerate(state)}
    shards = {file: [name for name in files if files[name] == file] for file in files.values()}
    return types.SimpleNamespace(is_sharded=True, filename_to_tensors=shards, tensor_to_filename=files, metadata={})


def exported(recipe: Recipe, engine: Any, folder: str) -> dict[str, torch.Tensor]:
    output = Path(folder, f"export{engine.global_rank}")
    if recipe.export == "16bit":
        output = Path(folder, "export")
        engine.save_16bit_model(str(output))
    else:
        engine.save_checkpoint(f"{folder}/end")
    torch.distributed.barrier()
    if recipe.export == "state_dict":
        return zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(f"{folder}/end")
    if recipe.export != "16bit":
        convert = zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict
        output.mkdir()
    if recipe.export == "zero_to_fp32":
        if "max_shard_size" in inspect.signature(convert).parameters:
            convert(f"{folder}/end", str(output), max_shard_size=None)
        else:
            convert(f"{folder}/end", str(output / "pytorch_model.bin"))
    if recipe.export == "shards":
        hub = types.SimpleNamespace(split_torch_state_dict_into_shards=split_in_two)
        installed = importlib.util.find_spec("huggingface_hub") and importlib.import_module("huggingface_hub")
        with mock.patch.dict(sys.modules, huggingface_hub=installed or hub):
            convert(f"{folder}/end", str(output), max_shard_size="1KB")
    if recipe.export == "safetensors":
        convert(f"{folder}/end", str(output), max_shard_size=None, safe_serialization=True)
        return importlib.import_module("safetensors.torch").load_file(output / "model.safetensors")
    files = [torch.load(file, map_location="cpu", weights_only=False) for file in output.glob("*.bin")]
    return {name: value for file in files for name, value in file.items()}
