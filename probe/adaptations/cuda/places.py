"""Turns an argument that names a CUDA device into the cell's. Dynamo traces this, so it has no side effects."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch

from ... import device


def is_cuda(place: Any) -> bool:
    if isinstance(place, torch.device):
        return place.type == "cuda"
    if isinstance(place, str):
        return place.startswith("cuda")
    return type(place) is int


def here(place: Any) -> Any:
    """Every GPU is the rank's one device. A name stays a name."""
    if not is_cuda(place):
        return place
    return device.kind() if isinstance(place, str) else torch.device(device.kind())


def translating(
    function: Callable[..., Any], name: str, position: int | None = None, convert: Callable[[Any], Any] = here
) -> Callable[..., Any]:
    """The function, with the argument of that name or position converted."""

    @functools.wraps(function)
    def translated(*args: Any, **kwargs: Any) -> Any:
        if name in kwargs:
            kwargs[name] = convert(kwargs[name])
        elif position is not None and len(args) > position:
            args = (*args[:position], convert(args[position]), *args[position + 1 :])
        return function(*args, **kwargs)

    return translated


def translate(
    owner: Any, function: str, name: str, position: int | None = None, convert: Callable[[Any], Any] = here
) -> None:
    """Does nothing where this release has no such function."""
    if original := getattr(owner, function, None):
        setattr(owner, function, translating(original, name, position, convert))
