"""Does `zero_to_fp32` give the trained weights, in each format that this release offers?"""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib.util
import inspect
import json
import shutil
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from deepspeed.utils import zero_to_fp32

from zeromatrix.protocol.checks import Outcome

from ..audit.layout import Layout
from ..audit.ranks import MAX, over_ranks
from ..audit.views import CHUNK
from ..base.stops import Stop, blaming_the_stack
from ..base.wording import some
from ..checkpoint import lack_of_room, sizes
from ..training import Training

SHARDS = 3


def run(training: Training) -> Outcome:
    layout, engine, checkpoint = training.audit.layout, training.audit.engine, training.checkpoint
    if layout is None or checkpoint.why_not():
        return Outcome("skipped", detail=training.audit.unknown or checkpoint.why_not())
    if training.job.stage == 0 or engine.has_moe_layers or type(engine.optimizer).__name__ == "BF16_Optimizer":
        what = "stage 0" if training.job.stage == 0 else "experts" if engine.has_moe_layers else "BF16_Optimizer"
        return Outcome("skipped", detail=f"zero_to_fp32 is not made for checkpoints of {what}")
    needs = sizes(layout)
    disk = needs.module + needs.optimizer + needs.exported
    if reason := lack_of_room(training.reporter.folder, disk, host=needs.optimizer + 2 * needs.exported):
        return Outcome("skipped", detail=reason)

    source, failures, most = checkpoint.save(), [], 0
    formats, left_out = _formats(engine.module, int(needs.exported / SHARDS))
    for name, options in formats.items():
        target = training.reporter.folder / "exported"
        if stop := _export(source, target, options):
            return Outcome(stop.status, detail=f"exporting as {name}: {stop}", crashed=True)
        wrong = _wrong_weights(engine.module, layout, _read(target), training.job.stage)
        torch.distributed.barrier()
        shutil.rmtree(target, ignore_errors=True)
        torch.distributed.barrier()
        if wrong:
            most = max(most, len(wrong))
            failures.append(f"as {name}, {len(wrong)} of {len(layout.weights)} weights are wrong: {some(wrong)}")
    if failures:
        return Outcome("failed", most, 0, f"zero_to_fp32 doesn't give the trained weights: {'; '.join(failures)}")
    return Outcome("passed", 0, 0, f"as {', '.join(formats)}{left_out}")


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


def _export(source: str, target: Path, options: dict[str, Any] | None) -> Stop | None:
    """Rank 0 does it, as a user would. Every rank learns whether it went well."""
    stop: Stop | None = None
    if torch.distributed.get_rank() == 0:
        target.mkdir()
        convert, file = zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict, target / "pytorch_model.bin"
        try:
            with blaming_the_stack(), _a_way_to_shard(), _collecting_only_new_garbage():
                if options is None:
                    torch.save(zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(source), file)
                else:
                    convert(
                        source,
                        str(file if "output_file" in inspect.signature(convert).parameters else target),
                        **options,
                    )
        except Stop as error:
            stop = error
    (stopped,) = over_ranks(stop is not None, operation=MAX)
    return stop or (Stop("it failed on rank 0") if stopped else None)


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


def _read(folder: Path) -> dict[str, torch.Tensor]:
    """Loads an export, by its index if it has one. The files are mapped, not read into memory."""
    index = next(folder.glob("*.index.json"), None)
    listed = json.loads(index.read_bytes())["weight_map"] if index else {}
    tensors: dict[str, torch.Tensor] = {}
    for file in (path for path in folder.iterdir() if path.suffix in (".bin", ".safetensors")):
        if file.suffix == ".bin":
            found = torch.load(str(file), map_location="cpu", mmap=True, weights_only=True)
        else:
            found = importlib.import_module("safetensors.torch").load_file(file)
        tensors |= {name: tensor for name, tensor in found.items() if not index or listed.get(name) == file.name}
    return tensors


def _wrong_weights(
    module: torch.nn.Module, layout: Layout, exported: Mapping[str, torch.Tensor], stage: int
) -> list[str]:
    """Each rank compares what it holds: its pieces of the masters, and of the frozen weights."""
    held = {weight: [weight.shard()] for weight in layout.weights if not weight.optimized}
    for master in layout.masters:
        for piece in master.pieces:
            held.setdefault(piece.weight, []).append((piece.start, piece.of(master.tensor)))
    names: dict[int, list[str]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    wrong = []
    for weight, parts in held.items():
        # A tied weight may stand under any of its names.
        copies = [exported[name] for name in names.get(id(weight.parameter), []) if name in exported]
        shape = getattr(weight.parameter, "ds_shape", weight.parameter.shape)
        # DeepSpeed saves frozen weights for the export from stage 2 on, and never those that it wasn't given.
        due = id(weight.parameter) in names and (weight.optimized or (stage > 1 and not weight.parameter.requires_grad))
        if due and not copies:
            wrong.append(f"{weight.name} (missing)")
        elif not all(copy.shape == shape and _holds(copy, *part) for copy in copies for part in parts):
            wrong.append(weight.name)
    if torch.distributed.get_rank() == 0:
        buffers = [(name, buffer) for name, buffer in module.named_buffers() if name in exported]
        wrong += [name for name, buffer in buffers if not _holds(exported[name], 0, buffer)]
    return wrong


def _holds(exported: torch.Tensor, start: int, own: torch.Tensor) -> bool:
    own = own.detach().reshape(-1)
    theirs = exported.detach().reshape(-1)[start : start + own.numel()]
    pairs = zip(theirs.split(CHUNK), own.split(CHUNK))
    return theirs.numel() == own.numel() and all(
        torch.allclose(left.float(), right.float().cpu(), rtol=0, atol=0, equal_nan=True) for left, right in pairs
    )
