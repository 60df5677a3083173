"""Finds the objects that a script has made, wherever it keeps them."""

from __future__ import annotations

import gc
import itertools
from typing import Any, Callable


def live_objects(is_wanted: Callable[[type], bool]) -> list[Any]:
    """Those whose class is wanted. The filter runs in C, as a training has some hundred thousand objects."""
    objects = gc.get_objects()
    kinds = set(filter(is_wanted, set(map(type, objects))))
    return list(itertools.compress(objects, map(kinds.__contains__, map(type, objects))))


def derives_from(kind: type, *names: str) -> bool:
    """By name, so that the library needn't be imported."""
    return any(base.__name__ in names for base in kind.__mro__)
