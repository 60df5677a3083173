"""Activation checkpointing keeps every activation, as if it were off."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from torch.utils import checkpoint

from ..base.patching import Patches

DEEPSPEEDS = "deepspeed.runtime.activation_checkpointing.checkpointing"


def apply(patches: Patches) -> None:
    call_directly(patches)


def call_directly(patches: Patches) -> None:
    """It patches what `checkpoint` itself calls, as models have imported that function by its name."""
    patches.wrap(checkpoint.CheckpointFunction, "apply", lambda _, function, keeps_draws, *args: function(*args))
    for name in ("_checkpoint_without_reentrant_generator", "_checkpoint_without_reentrant_generator_impl"):
        patches.wrap(checkpoint, name, _around_nothing)
    if DEEPSPEEDS in sys.modules:
        patches.wrap(sys.modules[DEEPSPEEDS].CheckpointFunction, "apply", _as_deepspeed_would)


def _around_nothing(generator: Any, /, *args: Any, **kwargs: Any) -> Iterator[None]:
    yield


def _as_deepspeed_would(apply: Any, function: Any, outputs: list[Any], /, *args: Any) -> None:
    returned = function(*args)
    outputs.extend(returned if isinstance(returned, (list, tuple)) else [returned])
