"""Finds the mildest cut of a transformers model that is small enough, has every kind of layer, and trains."""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from ...base.stops import describe
from ...base.wording import weights
from . import configs, sizes

# The weights that a token passes through in a copy that is small enough, and all weights of one that is still usable.
ENOUGH, MOST = 12e6, 400e6
TOKENS_TRIED = 8


class NoCopy(Exception):
    pass


def count(model: Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


def _cost(model: Module) -> int:
    """Looking a token up costs nothing. A head that is tied to the table does."""
    layers = [module for module in model.modules() if not isinstance(module, torch.nn.Embedding)]
    return sum(weight.numel() for layer in layers for weight in layer.parameters(recurse=False))


def stacks(model: Module) -> list[torch.nn.ModuleList]:
    """Its lists of layers, the largest first."""
    lists = [
        module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList) and "expert" not in name
    ]
    return sorted(lists, key=count, reverse=True)


def _kind_of(layer: Module) -> frozenset[Any]:
    """Its parts, with their switches. Whether a window or a rotation is on often shows only there."""
    return frozenset(
        (re.sub(r"\d+", "", name), type(part).__name__, key, "on" if type(value) is int else value)
        for name, part in layer.named_modules()
        for key, value in vars(part).items()
        if value is None or isinstance(value, (bool, str)) or (type(value) is int and "window" in key)
        if not re.search("last|final|name|path", key)
    )


def _depths(real: Module, parts: int) -> dict[int, int]:
    """For each number of layers, how many of the first have every kind, rounded up to what a pipeline can divide."""
    needed: dict[int, int] = {}
    for stack in filter(len, stacks(real)):
        kinds = [_kind_of(layer) for layer in stack]
        needed[len(stack)] = max(needed.get(len(stack), 2), *(kinds.index(kind) + 1 for kind in kinds))
    return {depth: min(depth, -(-kept // parts) * parts) for depth, kept in needed.items()}


def _classes(model: Module) -> set[type]:
    return set(map(type, model.modules()))


def built(kind: Any, config: Any, changes: dict[str, Any], place: str = "cpu") -> Any:
    config = copy.deepcopy(config)
    configs.change(config, changes)
    config._attn_implementation = "eager"
    with torch.device(place):
        return kind(config)


def chosen(kind: Any, config: Any, real: Module, parts: int, *, keeps_width: bool) -> dict[str, Any]:
    """The changes to the config. `real` is the model on the meta device. Raises NoCopy."""
    reasons: list[str] = []
    first_to_fail: dict[str, dict[str, Any]] = {}
    for changes in _by_preference(kind, config, real, parts, keeps_width, reasons):
        try:
            train_once(built(kind, config, changes))
            return changes
        except Exception as error:  # sizes that must agree in this architecture don't
            reason, is_about_inputs = describe(error), isinstance(error, ValueError)
        if reason in first_to_fail and is_about_inputs:
            return first_to_fail[reason]  # whatever its sizes, it wants other inputs, which the script has
        first_to_fail.setdefault(reason, changes)
        reasons.insert(0, reason)
    raise NoCopy(
        f"none of its smaller sizes work ({reasons[0]})" if reasons else "its config has no sizes that are known"
    )


def _by_preference(
    kind: Any, config: Any, real: Module, parts: int, keeps_width: bool, reasons: list[str]
) -> Iterator[dict[str, Any]]:
    values, seen, too_large = config.to_dict(), [], []
    for cut in sizes.cuts(_depths(real, parts), parts, keeps_width=keeps_width):
        changes = configs.differences(values, sizes.of_transformers(values, cut))
        if changes in seen:
            continue
        seen.append(changes)
        try:
            changes = _as_loaded(config, changes)
            empty = built(kind, config, changes, "meta")
        except Exception as error:
            reasons.append(describe(error))
            continue
        if lost := _classes(real) - _classes(empty):
            reasons.append(f"they leave no {next(iter(lost)).__name__}")
        elif count(empty) > MOST:
            reasons.append(f"they leave {weights(count(empty))} weights")
        elif _cost(empty) <= ENOUGH and cut.depths:
            yield changes
        else:
            too_large.append((_cost(empty) if cut.depths else 2 * _cost(empty), changes))
    yield from (changes for _, changes in sorted(too_large, key=lambda entry: entry[0]))


def _as_loaded(config: Any, changes: dict[str, Any]) -> dict[str, Any]:
    """With the sizes that the config's class works out from the smaller ones, as it will when the copy is loaded."""
    values = config.to_dict()
    small = configs.changed(values, changes)
    loaded = type(config).from_dict(copy.deepcopy(small)).to_dict()
    return configs.differences(values, configs.with_sizes_of(loaded, small))


def train_once(model: Any) -> bool:
    """False for one whose inputs are not known. It is only built."""
    if not (inputs := _inputs(model)):
        return False
    outputs = model.train()(**inputs)
    first = next(value for value in outputs.values() if torch.is_tensor(value) and value.requires_grad)
    first.float().mean().backward()
    if not first.isfinite().any():
        raise NoCopy("its output is not a number")
    return True


def _inputs(model: Any) -> dict[str, Any]:
    config = model.config
    tokens = torch.arange(3, 3 + TOKENS_TRIED).repeat(getattr(config, "num_codebooks", 1), 1)
    parameters = inspect.signature(model.forward).parameters
    is_contrastive = torch.is_tensor(getattr(model, "logit_scale", None))
    if "input_ids" in parameters and model.main_input_name == "input_ids" and not is_contrastive:
        optional = {"use_cache": False, "decoder_input_ids": tokens, "mm_token_type_ids": torch.zeros_like(tokens)}
        return {"input_ids": tokens, **{name: value for name, value in optional.items() if name in parameters}}
    side = getattr(config, "image_size", None)
    takes_only_images = "pixel_values" in parameters and not {"input_ids", "decoder_input_ids"} & parameters.keys()
    if takes_only_images and type(side) is int:
        return {"pixel_values": torch.randn(2, getattr(config, "num_channels", 3), side, side)}
    return {}
