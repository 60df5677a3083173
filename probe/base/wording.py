"""Small pieces of the probe's messages."""

from __future__ import annotations

from collections.abc import Sequence

NAMES_SHOWN = 3


def some(names: Sequence[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more


def size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.3g} MiB"


def weights(count: float) -> str:
    """As in 70.6B."""
    unit, letter = next(((unit, letter) for unit, letter in ((1e9, "B"), (1e6, "M")) if count >= unit), (1e3, "k"))
    return f"{count / unit:.3g}{letter}"
