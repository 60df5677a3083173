"""The DeepSpeed config of a cell. A module's has its "auto" values filled in; a script's framework fills its own."""

import math
import re
from pathlib import Path
from typing import Any

import hjson

from zeromatrix.base.errors import UsageError
from zeromatrix.base.files import read_user_text
from zeromatrix.base.secrets import remember_variables
from zeromatrix.protocol.stages import Stage, is_zero

MAX_MB, MAX_DEPTH = 1, 32
LEARNING_RATE = 1e-4
DEEPSPEED_DEFAULT = object()
# The probe fills these in, as only it knows the model's hidden size.
SIZES = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
OFFLOADS = ("offload_optimizer", "offload_param")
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
    "amp.enabled": False,
    "amp.opt_level": DEEPSPEED_DEFAULT,
    "zero_optimization.stage": DEEPSPEED_DEFAULT,
    "zero_optimization.stage3_gather_16bit_weights_on_model_save": False,
    **{f"zero_optimization.{offload}.device": "none" for offload in OFFLOADS},
    **{f"zero_optimization.{offload}.nvme_path": DEEPSPEED_DEFAULT for offload in OFFLOADS},
    **{f"zero_optimization.{key}": DEEPSPEED_DEFAULT for key in SIZES},
}
SUFFIXES = (".json", ".hjson")
TELLING_KEYS = {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"}
SECTIONS = ("bf16", "fp16", "optimizer", "scheduler", "zero_optimization")
# As Python's json writes them. Hjson would take the rest of the line for a text, with any further keys in it.
NOT_FINITE = re.compile(r'"(?:[^"\\\n]|\\.)*"|(?<![\w-])(?P<number>NaN|-?Infinity)(?=\s*[,}\]])')
KNOWN_KEYS = {part for name in AUTO for part in name.split(".")} | {"type", "bfloat16"}


class _AsWritten(float):
    """Hjson makes 1 of 1.0. Trainer reads a script's config as JSON, and stored definitions hold the 1.0."""

    def __eq__(self, other: object) -> bool:
        return False


def _quoted_number(found: re.Match[str]) -> str:
    return f'"{found["number"]}"' if found["number"] else found[0]


def parsed(path: Path) -> dict[str, Any]:
    """Parses the file with Hjson, as DeepSpeed does. The keys that zeromatrix reads are put in lower case."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        # DeepSpeed's keys are all lower case, and it ignores most that it doesn't know.
        found: dict[str, Any] = {}
        for key, value in pairs:
            name = key.lower() if key.lower() in KNOWN_KEYS else key
            if name in found:
                raise UsageError(f"{path}: duplicate key {key!r}")
            found[name] = value
        return found

    text = read_user_text(path, MAX_MB)
    try:
        config = hjson.loads(NOT_FINITE.sub(_quoted_number, text), object_pairs_hook=unique, parse_float=_AsWritten)
    except hjson.HjsonDecodeError as error:
        rest = text[error.pos :].partition("\n")[0][:40]
        found = f", at {rest!r}" if rest.strip() else ""
        raise UsageError(f"{path}:{error.lineno}: not valid JSON or Hjson: {error.msg}{found}") from error
    except IndexError as error:
        raise UsageError(f"{path}: not valid JSON or Hjson: a comment or a text has no end") from error
    except (RecursionError, ValueError, OverflowError) as error:
        raise UsageError(f"{path}: nested deeper than the limit of {MAX_DEPTH}, or a number is too long") from error
    if not isinstance(config, dict) or not (config or "{" in text):
        raise UsageError(f"{path}: must hold one JSON object")
    return config


def is_one(path: Path) -> bool:
    """Whether a file that may as well be data is a DeepSpeed config."""
    try:
        text = read_user_text(path, MAX_MB)
        return any(key in text.lower() for key in TELLING_KEYS) and bool(TELLING_KEYS & parsed(path).keys())
    except UsageError:
        return False


def read(path: Path, for_script: bool = False) -> dict[str, Any]:
    """The validated config as it is written, but with every "auto" in lower case."""
    config = parsed(path)
    if "bfloat16" in config:
        config.setdefault("bf16", config.pop("bfloat16"))
    for section in SECTIONS:
        if not isinstance(config.get(section, {}), dict):
            raise UsageError(f"{path}: {section} must be an object, not {config[section]!r}")
    config = _tidied(config, (), path, for_script)
    for dtype in ("bf16", "fp16"):
        if (enabled := config.get(dtype, {}).get("enabled", False)) != "auto" and not isinstance(enabled, bool):
            raise UsageError(f'{path}: {dtype}.enabled must be true, false or "auto", not {enabled!r}')
    if all(config.get(dtype, {}).get("enabled") is True for dtype in ("bf16", "fp16")):
        raise UsageError(f"{path}: bf16 and fp16 are both enabled")
    return dict(config)


def _tidied(value: Any, location: tuple[str, ...], path: Path, for_script: bool) -> Any:
    if len(location) > MAX_DEPTH:
        raise UsageError(f"{path}: nested deeper than the limit of {MAX_DEPTH}")
    if isinstance(value, dict):
        odd = next((key for key in value if key != key.lower()), None)
        if odd and location in ((), ("zero_optimization",), ("bf16",), ("fp16",)):
            raise UsageError(f"{path}: DeepSpeed would not read the key {odd!r}; did you mean {odd.lower()!r}?")
        return {key: _tidied(item, (*location, key), path, for_script) for key, item in value.items()}
    if isinstance(value, list):
        return [_tidied(item, (*location, str(at)), path, for_script) for at, item in enumerate(value)]
    if isinstance(value, str):
        remember_variables({location[-1]: value})  # such as comet.api_key, which DeepSpeed prints with its config
    if isinstance(value, str) and value.strip().lower() == "auto":
        if (name := ".".join(location)) not in AUTO and not for_script:
            raise UsageError(f'{path}: {name} is "auto", which zeromatrix can\'t fill in; give it a value')
        return "auto"
    if value == "NaN":
        raise UsageError(f"{path}: {'.'.join(location)} is NaN; give it a number")
    if value in ("Infinity", "-Infinity"):
        return float(value)
    if isinstance(value, str) and re.fullmatch(r"(True|False|None|auto|none|cpu|nvme),", value):
        advice = "write true, false and null in lower case, and put quotes around text"
        raise UsageError(f"{path}: DeepSpeed would read {'.'.join(location)} as the text {value!r}; {advice}")
    return float(value) if isinstance(value, _AsWritten) else value


def whole_numbers(value: Any) -> Any:
    """Makes integers of 5e8 and 4.0, as DeepSpeed's reader does. Lists stay: Adam's betas must be floats."""
    if isinstance(value, dict):
        return {key: whole_numbers(item) for key, item in value.items()}
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1e10 else value


def _filled(value: Any, location: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        items = {key: _filled(item, (*location, key)) for key, item in value.items()}
        return {key: item for key, item in items.items() if item is not DEEPSPEED_DEFAULT}
    return AUTO[".".join(location)] if value == "auto" else value


def auto_sizes(own: dict[str, Any]) -> list[str]:
    return [key for key in SIZES if own.get("zero_optimization", {}).get(key) == "auto"]


def stated_dtype(config: dict[str, Any]) -> str | None:
    enabled = {dtype: config.get(dtype, {}).get("enabled") for dtype in ("bf16", "fp16")}
    for dtype, on in enabled.items():
        if on is True:
            return dtype
    return "fp32" if enabled["bf16"] is False else None


def _implied_accumulation(own: dict[str, Any], ranks: int) -> dict[str, int]:
    """The accumulation that follows from the batch sizes, rounded up where the ranks don't divide the batch."""
    whole, micro = own.get("train_batch_size"), own.get("train_micro_batch_size_per_gpu")
    stated = own.get("gradient_accumulation_steps", "auto") != "auto"
    if stated or not (isinstance(whole, int) and isinstance(micro, int) and min(whole, micro) > 0):
        return {}
    return {"gradient_accumulation_steps": math.ceil(whole / (micro * ranks))}


def for_cell(own: dict[str, Any], stage: Stage, dtype: str, ranks: int) -> dict[str, Any]:
    """The config with which a module trains in one cell."""
    filled = _filled(own)
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "optimizer": {"type": "Adam", "params": {"lr": LEARNING_RATE, "torch_adam": True}},
        # DeepSpeed's default differs between releases; a user's own config keeps that meaning.
        **({} if filled else {"gradient_clipping": 0.0}),
        **filled,
        **_implied_accumulation(whole_numbers(own), ranks),
    }
    config.pop("train_batch_size", None)  # it follows from the cell's ranks
    config.setdefault("zero_optimization", {})["stage"] = stage if is_zero(stage) else 0
    for name in ("bf16", "fp16"):
        config.setdefault(name, {})["enabled"] = name == dtype
    return config
