"""torch.compile gives back what it was given."""

from __future__ import annotations

from typing import Any

import torch

from ..base.patching import Patches


def apply(patches: Patches) -> None:
    patches.wrap(torch, "compile", _as_it_is)


def _as_it_is(compile: Any, /, model: Any = None, **options: Any) -> Any:
    if model is None:  # used as a decorator with options
        return lambda function: function
    return model
