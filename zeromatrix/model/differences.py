"""The kinds of difference between two runs, and the further runs that tell what a difference means."""

from fnmatch import fnmatchcase
from typing import Literal, NamedTuple, get_args

from zeromatrix.base.errors import suggest

# Causes come before their effects.
DifferenceKind = Literal[
    "start",
    "data",
    "settings",
    "schedule",
    "forward",
    "loss",
    "gradient",
    "update",
    "length",
    "state",
    "evaluation",
    "saved",
]
KINDS: tuple[DifferenceKind, ...] = get_args(DifferenceKind)
# These are computed, so rounding alone can move them.
COMPUTED_KINDS: tuple[DifferenceKind, ...] = ("forward", "loss", "gradient", "update")
# These are of what surrounds the training: its buffers and second models, its evaluation, and its files.
SURROUNDING_KINDS: tuple[DifferenceKind, ...] = ("state", "evaluation", "saved")
NAMELESS_KINDS: tuple[DifferenceKind, ...] = ("schedule", "loss", "length")


class Control(NamedTuple):
    """A control run: one side of a comparison once more, with these switches."""

    side: Literal["old", "new"]
    switches: tuple[str, ...]


def checked_allowance(text: str) -> str:
    """`KIND` or `KIND:NAME`, tidied. Raises ValueError with the cause."""
    written, colon, name = (part.strip() for part in text.partition(":"))
    kind = written.lower()
    if kind not in KINDS:
        raise ValueError(f"{written!r} is no kind of difference{suggest(written, KINDS)}")
    if colon and not name:
        raise ValueError(f"{text!r} lacks a name after its colon; write {kind} to allow every one")
    if name and kind in NAMELESS_KINDS:
        raise ValueError(f"a difference in {kind} has no name; write {kind} alone")
    return f"{kind}{colon}{name}"


def allows(allowance: str, kind: str, name: str) -> bool:
    """A name may hold `*`."""
    allowed, colon, pattern = allowance.partition(":")
    return allowed == kind and (not colon or pattern == name or fnmatchcase(name, pattern))
