"""The forms in which `zero_to_fp32` writes a checkpoint's weights."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib.util
import inspect
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from deepspeed.utils import zero_to_fp32

from ..layout import Weight
from ..mesh import Mesh
from ..protocol import Exports
from .on_cpu import gathers_in_order

SHARDS = 3


def exports_of(engine: Any, mesh: Mesh, shard_bytes: int) -> Exports | str:
    stage = engine.zero_optimization_stage()
    if getattr(engine, "autotp_size", int)() > 1 or getattr(engine.optimizer, "swap_optimizer", False):
        gathered = {"a gathered state dict": functools.partial(_gather, engine)}
        return Exports("DeepSpeed's gathering of the model", dict(gathered), "", lambda weight: True, is_of_module=True)
    unfit = {
        "stage 0": stage == 0,
        "experts": engine.has_moe_layers,
        "BF16_Optimizer": type(engine.optimizer).__name__ == "BF16_Optimizer",
        "a pipeline, which has a file for each layer": engine.pipeline_parallelism,
        "an `mpu`, whose parts only its own library can join": "tensor" in mesh.degrees,
    }
    if what := next((name for name, holds in unfit.items() if holds), ""):
        return f"zero_to_fp32 is not made for checkpoints of {what}"

    def includes(weight: Weight) -> bool:
        """DeepSpeed saves frozen weights for the export from stage 2 on, and never those that it wasn't given."""
        return weight.optimized or (stage > 1 and not weight.parameter.requires_grad)

    formats, left_out = _formats(engine.module, shard_bytes)
    writers: dict[str, Any] = {name: functools.partial(_export, options) for name, options in formats.items()}
    return Exports("zero_to_fp32", writers, left_out, includes)


def _gather(engine: Any, source: str, target: Path) -> None:
    """As accelerate and Trainer save such a model."""
    with gathers_in_order():
        state = (
            getattr(engine, "_consolidated_16bit_state_dict", None) or engine._zero3_consolidated_16bit_state_dict
        )()
    if engine.global_rank == 0:
        torch.save(state, target / "pytorch_model.bin")


def _formats(module: torch.nn.Module, shard_bytes: int) -> tuple[dict[str, dict[str, Any] | None], str]:
    """The arguments for each, or None for the function that writes no file; and what could not be tried."""
    offered = inspect.signature(zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict).parameters
    formats: dict[str, dict[str, Any] | None] = {"a state dict": None, "one file": {}}
    if "max_shard_size" in offered:
        formats["shards"] = {"max_shard_size": shard_bytes}
    if "safe_serialization" in offered:
        if not importlib.util.find_spec("safetensors"):
            return formats, "; not as safetensors, which is not installed"
        if len(list(module.named_parameters(remove_duplicate=False))) > len(list(module.parameters())):
            return formats, "; not as safetensors, which refuses tied weights"
        formats["safetensors"] = {"safe_serialization": True}
    return formats, ""


def _export(options: dict[str, Any] | None, source: str, target: Path) -> None:
    convert, file = zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict, target / "pytorch_model.bin"
    with _a_way_to_shard(), _collecting_only_new_garbage():
        if options is None:
            torch.save(zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(source), file)
        else:
            convert(source, str(file if "output_file" in inspect.signature(convert).parameters else target), **options)


def _collecting_only_new_garbage() -> contextlib.AbstractContextManager[Any]:
    """The export collects after each file, and would go through all that Dynamo has made every time."""
    return mock.patch.object(gc, "collect", functools.partial(gc.collect, generation=1))


@contextlib.contextmanager
def _a_way_to_shard() -> Iterator[None]:
    """By default the export asks huggingface_hub which tensor goes into which file. A stack need not have that."""
    if importlib.util.find_spec("huggingface_hub"):
        yield
        return
    sys.modules["huggingface_hub"] = stand_in = types.ModuleType("huggingface_hub")
    vars(stand_in)["split_torch_state_dict_into_shards"] = _split
    try:
        yield
    finally:
        del sys.modules["huggingface_hub"]


def _split(tensors: Mapping[str, Any], filename_pattern: str, max_shard_size: int | str) -> Any:
    count = SHARDS if isinstance(max_shard_size, int) else 1
    files = {
        name: filename_pattern.format(suffix=f"-{at * count // len(tensors) + 1:05}" if count > 1 else "")
        for at, name in enumerate(tensors)
    }
    contents = {file: [name for name in files if files[name] == file] for file in files.values()}
    return types.SimpleNamespace(
        is_sharded=count > 1, filename_to_tensors=contents, tensor_to_filename=files, metadata={}
    )
