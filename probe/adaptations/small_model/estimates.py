"""How many weights a model has, from its config alone."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from typing import Any

import torch

from . import sizes
from .configs import is_inner_config
from .loaders import DIFFUSERS, Wanted, inside_a_loader


def weights_of(wanted: Wanted) -> int:
    if wanted.library != DIFFUSERS:
        return _of_a_transformer(wanted.values)
    with inside_a_loader(), torch.device("meta"):
        return sum(weight.numel() for weight in wanted.kind.from_config(wanted.values).parameters())


def weights_to_download(download: Any, args: Any, kwargs: dict[str, Any]) -> int:
    """At least so many are in the largest model of a snapshot of the hub. 0 if the hub's client can't say."""
    of_folders: Counter[str] = Counter()
    with contextlib.suppress(Exception):
        is_a_model = kwargs.get("repo_type") in (None, "model")
        for file in download(*args, **{**kwargs, "dry_run": True}) if is_a_model else ():
            if file.filename.endswith(".safetensors"):
                of_folders[os.path.dirname(file.filename)] += file.file_size
    return max(of_folders.values(), default=0) // torch.float32.itemsize


def _of_a_transformer(values: dict[str, Any]) -> int:
    """By a formula, as ZeRO-3 may be sharding each module that is built. It is off by up to a half."""

    def most(keys: list[str], default: int = 0) -> int:
        return max((values[key] for key in keys if type(values.get(key)) is int), default=default)

    inside = sum(_of_a_transformer(value) for key, value in values.items() if is_inner_config(key, value))
    width = most([sizes.first_key(values, sizes.WIDTH)])
    inner = most([key for key in values if sizes.INNER.search(key)], 4 * width)
    experts = most(sizes.keys_like(values, sizes.EXPERTS), 1)
    feed_forward = max(inner, experts * most(["moe_intermediate_size"], inner))
    layer = 3 * width * width + int(2.7 * width * feed_forward)
    depth = most(sizes.keys_like(values, sizes.DEPTH)) * (2 if values.get("is_encoder_decoder") else 1)
    tables = 1 if values.get("tie_word_embeddings", True) else 2
    return inside + depth * layer + tables * most(["vocab_size"]) * width
