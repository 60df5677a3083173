"""What a stack lacks, or refuses on purpose."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
import re
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import deepspeed
from deepspeed.utils import zero_to_fp32

from .recipe import Recipe

REFUSAL = re.compile(
    r"not (yet |currently )?(supported|compatible|implemented)|(does not|doesn't|do not) (yet |currently )?support"
    r"|unsupported|incompatible|only (supported|supports|compatible)|cannot be used (together|with)"
    r"|must use|must be set|requires\b",
    re.IGNORECASE,
)


def _converts_with(parameter: str) -> bool:
    return parameter in inspect.signature(zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict).parameters


def _has_deepcompile() -> bool:
    return hasattr(deepspeed.DeepSpeedEngine, "is_deepcompile_enabled") and bool(
        importlib.import_module("deepspeed.compile.util").is_deepcompile_supported()
    )


NEEDS: dict[str, tuple[Callable[[], Any], str]] = {
    "fp16": (lambda: deepspeed.get_accelerator().is_fp16_supported(), "DeepSpeed has no fp16 on this device"),
    "autocast": (
        lambda: hasattr(deepspeed.DeepSpeedEngine, "torch_autocast_enabled"),
        "this release has no torch_autocast",
    ),
    "muon": (lambda: "muon" in deepspeed.runtime.config.DEEPSPEED_OPTIMIZERS, "this release has no Muon"),
    "loss.backward": (lambda: hasattr(deepspeed.DeepSpeedEngine, "scale"), "this release has no loss.backward()"),
    "compile": (lambda: hasattr(deepspeed.DeepSpeedEngine, "compile"), "this release has no engine.compile()"),
    "deepcompile": (_has_deepcompile, "this release has no DeepCompile for this device"),
    "shards": (lambda: _converts_with("max_shard_size"), "this release exports no shards"),
    "safetensors": (
        lambda: _converts_with("safe_serialization") and importlib.util.find_spec("safetensors"),
        "safetensors is not installed, or this release doesn't export it",
    ),
}


@functools.cache
def lacking(need: str) -> str:
    """Why the stack can't, or nothing."""
    is_met, reason = NEEDS[need]
    return "" if is_met() else reason


def builder_of(op: str) -> Any:
    """The op's builder, or None where the device has no such op."""
    builder = deepspeed.get_accelerator().create_op_builder(op)
    return None if builder is None or type(builder).__name__ == "NotImplementedBuilder" else builder


def is_refusal(error: BaseException, recipe: Recipe) -> bool:
    """DeepSpeed itself raised it, and says that it doesn't do this. The same words from torch are a fault."""
    frames = traceback.extract_tb(error.__traceback__)
    if Path(deepspeed.__file__).parent not in Path(frames[-1].filename).parents:
        return False
    if isinstance(error, AssertionError):
        # Once training runs, an assertion is a broken invariant, unless the model really makes a gradient twice.
        twice = (recipe.model, recipe.checkpointing) == ("reused", "reentrant")
        meant = twice or any(frame.name == "start_engine" for frame in frames)
    else:
        meant = (frames[-1].line or "").startswith("raise ")
    return meant and (isinstance(error, NotImplementedError) or bool(REFUSAL.search(str(error))))
