"""Keeps a wrapper of the probe out of a script's graphs."""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch
import torch._dynamo

from .patching import Wrapper


def untraced(wrapper: Wrapper) -> Wrapper:
    """For a call that the probe can afford to miss in compiled code. Dynamo sees only the original function."""

    def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch._dynamo.is_compiling():
            return original(*args, **kwargs)
        return wrapper(original, *args, **kwargs)

    return call


def always_run(wrapper: Wrapper) -> Wrapper:
    """For a call that breaks a graph anyway. Dynamo still compiles the original, as it would without the wrapper."""
    if isinstance(wrapper, MethodType):  # older releases mark the function, which a bound method doesn't allow
        return MethodType(always_run(wrapper.__func__), wrapper.__self__)
    return torch._dynamo.disable(wrapper, recursive=False)
