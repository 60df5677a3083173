"""Tells that a library has moved a private part which the probe relies on, so that this is not blamed on the stack."""

from __future__ import annotations

import inspect
import sys
import traceback
from pathlib import Path
from types import FrameType

from .own_files import is_the_probe

WRAPPING = str(Path(__file__).with_name("patching.py"))


def not_supported(library: str, detail: str) -> str:
    package = library.partition(".")[0]
    release = f"{package} {getattr(sys.modules.get(package), '__version__', '')}".strip()
    return f"this release is not supported yet: {release} has changed a part that zeromatrix relies on ({detail})"


def changed_library(error: BaseException) -> str:
    """The library's name, if the probe's own code has asked it for something that it no longer has; or else empty."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name != "__getattr__"]
    if not frames or not is_the_probe(frames[-1].f_code.co_filename):
        return changed_library(error.__cause__) if error.__cause__ else ""  # a lazy import raises an error of its own
    name = ""
    if isinstance(error, ImportError):
        name = error.name or ""
    elif isinstance(error, AttributeError):
        name = _module_of(getattr(error, "obj", None))
    elif isinstance(error, TypeError):
        name = _module_of(_function_with_new_arguments(frames[-1]))
    file = getattr(sys.modules.get(name.partition(".")[0]), "__file__", None) or ""
    return name if "-packages/" in file and not name.startswith("zeromatrix") else ""


def _module_of(owner: object) -> str:
    return str(owner.__name__ if inspect.ismodule(owner) else getattr(owner, "__module__", "") or "")


def _function_with_new_arguments(frame: FrameType) -> object:
    """One that accepts a call which the probe's wrapper around it has refused."""
    names = frame.f_locals
    if frame.f_code.co_filename != WRAPPING or not {"original", "args", "kwargs"} <= names.keys():
        return None
    try:
        inspect.signature(names["original"]).bind(*names["args"], **names["kwargs"])
    except (TypeError, ValueError):
        return None
    return names["original"]
