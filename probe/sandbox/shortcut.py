"""Spares the tracer the calls of `os.stat` that ask about the environment or the probe, which are most of them."""

from __future__ import annotations

import functools
import os
import sys
from pathlib import Path
from typing import Any

from ..base.imports import PROBE_FOLDER
from .places import Places

# The kernel ignores the folder's descriptor where a path is absolute, and the filter lets this one pass.
UNTRACED = 0x7A65726F


def open_environment(places: Places) -> tuple[str, ...]:
    """The start of every path in this environment, if nothing in it is diverted."""
    return (f"{sys.prefix}/",) if places.is_open(os.path.realpath(sys.prefix)) else ()


def stat_the_environment_untraced(places: Places) -> None:
    inside = open_environment(places)
    above = {sys.prefix, *map(str, Path(sys.prefix).parents)}

    def stat(original: Any, /, path: Any, *args: Any, **kwargs: Any) -> Any:
        text = str(path) if isinstance(path, (str, Path)) else ""
        # Dynamo extracts the stack all the time, and Python then asks about the source of each frame.
        is_own_source = text.startswith(f"{PROBE_FOLDER}/") and text.endswith(".py")
        if text in above or ((text.startswith(inside) or is_own_source) and "/../" not in text):
            kwargs["dir_fd"] = UNTRACED
        return original(path, *args, **kwargs)

    for name in ("stat", "lstat") if inside else ():
        original = getattr(os, name)
        # Like a built-in function, and unlike a plain one, a partial doesn't turn into a method in a class.
        setattr(os, name, functools.update_wrapper(functools.partial(stat, original), original))
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if original in able:
                able.add(getattr(os, name))
