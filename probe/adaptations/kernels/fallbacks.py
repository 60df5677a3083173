"""The layers in plain torch that transformers runs by itself where a package's kernels can't."""

from __future__ import annotations

import importlib.util
import re
from typing import Any

from zeromatrix.protocol.adaptations import GPU_PACKAGES, Adapting

from ... import device

# The classes of the layers that call each package.
CALLERS = {
    "flash-linear-attention": "DeltaNet|LinearAttention|DeltaAttention",
    "mamba-ssm": "Mamba.*Mixer|Mixer$",
    "causal-conv1d": "DeltaNet|Mixer$|ShortConv",
}


def stood_in_for(model: Any, adapting: Adapting) -> str:
    """The package of the user's that a layer of this model would have called on a GPU, if any."""
    classes = [type(module).__name__ for module in model.modules()]
    for package, pattern in CALLERS.items() if device.kind() != "cuda" else ():
        is_the_users = package in adapting.kernels or importlib.util.find_spec(GPU_PACKAGES[package])
        if is_the_users and any(re.search(pattern, name) for name in classes):
            return package
    return ""
