"""Keeps a wrapper of the probe out of a script's graphs."""

from __future__ import annotations

from typing import Any

import torch
import torch._dynamo

from .patching import Wrapper


def untraced(wrapper: Wrapper) -> Wrapper:
    """Dynamo sees only the original function. Where that breaks the graph, the wrapper runs as usual."""

    def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch._dynamo.is_compiling():
            return original(*args, **kwargs)
        return wrapper(original, *args, **kwargs)

    return call
