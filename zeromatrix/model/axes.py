"""The axes of `parity`."""

from typing import Literal, get_args

from zeromatrix.base.errors import suggest

Axis = Literal["stage", "accumulation", "ranks", "restart", "compile", "device"]
AXES: tuple[Axis, ...] = get_args(Axis)


def checked_axis(text: str) -> Axis:
    """Raises ValueError with the cause."""
    for axis in AXES:
        if axis == text.strip().lower():
            return axis
    raise ValueError(f"unknown axis {text!r}{suggest(text, AXES)}")
