"""Loads a saved model by its library's own call. It runs in a new process, as the model's user would start one."""

from __future__ import annotations

import importlib
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from ..base.stops import describe
from ..inspection.replay import float_outputs, mapped
from ..trace.inputs import MASK, without_padding
from .fingerprints import fingerprint, is_whole, sampled

MOST_VALUES = 1 << 18


@dataclass
class Recipe:
    """How to load a folder, and the batch to try it on."""

    folder: str
    # The folder holds a whole model, or an adapter of PEFT's or of diffusers' for one.
    holds: Literal["model", "peft", "lora"]
    # The module and the name of the model's class.
    kind: tuple[str, str]
    # Where the model under an adapter was loaded from, with the options of that call.
    base: tuple[str, dict[str, Any]] = ("", {})
    # For diffusers' `load_lora_adapter`.
    options: dict[str, Any] = field(default_factory=dict)
    # A script may have added tokens to the base of PEFT's adapter.
    vocabulary: int = 0
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    # The 16-bit dtype in which the training computes, if it does.
    narrow: torch.dtype | None = None


@dataclass
class Loaded:
    # Why it could not be loaded, or else why not be called.
    load_error: str = ""
    call_error: str = ""
    # The base of an adapter could be loaded, so any error is the folder's.
    has_base: bool = False
    fingerprints: set[int] = field(default_factory=set)
    output: torch.Tensor | None = None
    narrow_output: torch.Tensor | None = None


def main_output(output: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """Some values of the first output that is no single number, without the padded positions."""
    tensor = next((tensor for tensor in float_outputs(output) if tensor.numel() > 1), None)
    if tensor is None:
        return None
    flat = without_padding(tensor.detach(), kwargs.get(MASK)).reshape(-1)
    return flat[:: len(flat) // MOST_VALUES | 1].float().nan_to_num(0, 0, 0).clamp(-1e4, 1e4).cpu()


def _load(recipe: Recipe, loaded: Loaded) -> Any:
    kind = getattr(importlib.import_module(recipe.kind[0]), recipe.kind[1])
    if recipe.holds == "model":
        loaded.has_base = True
        return kind.from_pretrained(recipe.folder)
    place, options = recipe.base
    model = kind.from_pretrained(place, **options)
    if recipe.vocabulary and model.config.vocab_size != recipe.vocabulary:
        model.resize_token_embeddings(recipe.vocabulary)
    loaded.has_base = True
    if recipe.holds == "lora":
        model.load_lora_adapter(recipe.folder, **recipe.options)
        return model
    return importlib.import_module("peft").PeftModel.from_pretrained(model, recipe.folder)


def _called(model: Any, recipe: Recipe, dtype: torch.dtype) -> torch.Tensor | None:
    args, kwargs = mapped(
        (recipe.args, recipe.kwargs), lambda value: value.to(dtype) if value.is_floating_point() else value
    )
    torch.manual_seed(0)
    return main_output(model.to(dtype)(*args, **kwargs), kwargs)


def main(question: str, answer: str) -> None:
    recipe, loaded = pickle.loads(Path(question).read_bytes()), Loaded()
    try:
        model = _load(recipe, loaded).eval().requires_grad_(False)
    except Exception as error:
        loaded.load_error = describe(error)
    else:
        loaded.fingerprints = {fingerprint(sampled(weight)) for weight in model.parameters() if is_whole(weight)}
        try:
            loaded.output = _called(model, recipe, torch.float32)
            if recipe.narrow:
                loaded.narrow_output = _called(model, recipe, recipe.narrow)
        except Exception as error:
            loaded.call_error = describe(error)
    Path(answer).write_bytes(pickle.dumps(loaded))
