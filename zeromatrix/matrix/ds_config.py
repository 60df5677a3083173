"""The DeepSpeed config of a cell: the defaults, or the user's own with its "auto" values filled in."""

import copy
import json
from pathlib import Path
from typing import Any

from zeromatrix.base.errors import UsageError
from zeromatrix.base.files import read_user_text

MAX_MB, MAX_DEPTH = 1, 32
LEARNING_RATE = 1e-4
DEEPSPEED_DEFAULT = object()
AUTO: dict[str, Any] = {
    "train_batch_size": DEEPSPEED_DEFAULT,
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": 1,
    "gradient_clipping": 1.0,
    "bf16.enabled": DEEPSPEED_DEFAULT,
    "fp16.enabled": DEEPSPEED_DEFAULT,
    "optimizer.params.lr": LEARNING_RATE,
    "optimizer.params.betas": [0.9, 0.999],
    "optimizer.params.eps": 1e-8,
    "optimizer.params.weight_decay": 0.0,
    "scheduler.params.warmup_min_lr": 0.0,
    "scheduler.params.warmup_max_lr": LEARNING_RATE,
    "scheduler.params.warmup_num_steps": 2,
    "scheduler.params.total_num_steps": 1000,
    "zero_optimization.stage": DEEPSPEED_DEFAULT,
    "zero_optimization.reduce_bucket_size": DEEPSPEED_DEFAULT,
    "zero_optimization.stage3_prefetch_bucket_size": DEEPSPEED_DEFAULT,
    "zero_optimization.stage3_param_persistence_threshold": DEEPSPEED_DEFAULT,
}
SECTIONS = ("bf16", "fp16", "optimizer", "scheduler", "zero_optimization")
KNOWN_KEYS = {part for name in AUTO for part in name.split(".")} | {"type", "bfloat16"}


def read(path: Path) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        # DeepSpeed's keys are all lower case, and it ignores most that it doesn't know.
        found: dict[str, Any] = {}
        for key, value in pairs:
            name = key.lower() if key.lower() in KNOWN_KEYS else key
            if name in found:
                raise UsageError(f"{path}: duplicate key {key!r}")
            found[name] = value
        return found

    try:
        config = json.loads(read_user_text(path, MAX_MB), object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        found = repr(error.doc[error.pos :].partition("\n")[0][:40]) if error.doc[error.pos :] else "the end"
        hint = "JSON has no comments and no trailing commas"
        raise UsageError(f"{path}:{error.lineno}: not valid JSON: {error.msg}, at {found}; {hint}") from error
    except (RecursionError, ValueError) as error:
        raise UsageError(f"{path}: nested deeper than the limit of {MAX_DEPTH}, or a number is too long") from error
    if not isinstance(config, dict):
        raise UsageError(f"{path}: must hold one JSON object")
    if "bfloat16" in config:
        config.setdefault("bf16", config.pop("bfloat16"))
    for section in SECTIONS:
        if not isinstance(config.get(section, {}), dict):
            raise UsageError(f"{path}: {section} must be an object, not {config[section]!r}")
    filled: dict[str, Any] = _filled(config, (), path)
    for dtype in ("bf16", "fp16"):
        if not isinstance(filled.get(dtype, {}).get("enabled", False), bool):
            raise UsageError(f'{path}: {dtype}.enabled must be true, false or "auto", not {filled[dtype]["enabled"]!r}')
    if all(filled.get(dtype, {}).get("enabled") for dtype in ("bf16", "fp16")):
        raise UsageError(f"{path}: bf16 and fp16 are both enabled")
    return filled


def _filled(value: Any, location: tuple[str, ...], path: Path) -> Any:
    if len(location) > MAX_DEPTH:
        raise UsageError(f"{path}: nested deeper than the limit of {MAX_DEPTH}")
    if isinstance(value, dict):
        odd = next((key for key in value if key != key.lower()), None)
        if odd and location in ((), ("zero_optimization",), ("bf16",), ("fp16",)):
            raise UsageError(f"{path}: DeepSpeed would not read the key {odd!r}; did you mean {odd.lower()!r}?")
        items = {key: _filled(item, (*location, key), path) for key, item in value.items()}
        return {key: item for key, item in items.items() if item is not DEEPSPEED_DEFAULT}
    if isinstance(value, list):
        return [_filled(item, (*location, str(at)), path) for at, item in enumerate(value)]
    if isinstance(value, str) and value.strip().lower() == "auto":
        if (name := ".".join(location)) not in AUTO:
            raise UsageError(f'{path}: {name} is "auto", which zeromatrix can\'t fill in; give it a value')
        return AUTO[name]
    return value


def stated_dtype(config: dict[str, Any]) -> str | None:
    enabled = {dtype: config.get(dtype, {}).get("enabled") for dtype in ("bf16", "fp16")}
    for dtype, on in enabled.items():
        if on:
            return dtype
    return "fp32" if enabled["bf16"] is False else None


def for_cell(own: dict[str, Any], stage: int, dtype: str) -> dict[str, Any]:
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "optimizer": {"type": "Adam", "params": {"lr": LEARNING_RATE, "torch_adam": True}},
        # DeepSpeed's default differs between releases; a user's own config keeps that meaning.
        **({} if own else {"gradient_clipping": 0.0}),
        **copy.deepcopy(own),
    }
    config.pop("train_batch_size", None)  # it follows from the cell's ranks
    config.setdefault("zero_optimization", {})["stage"] = stage
    for name in ("bf16", "fp16"):
        config.setdefault(name, {})["enabled"] = name == dtype
    return config
