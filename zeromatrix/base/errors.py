"""Exit codes, and the errors that are shown without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from enum import IntEnum


class Exit(IntEnum):
    PASSED = 0
    FAILED = 1
    USAGE = 2
    UNKNOWN = 3
    INTERRUPTED = 130


class ZeromatrixError(Exception):
    exit_code = Exit.UNKNOWN


class UsageError(ZeromatrixError):
    """A wrong command line or input file."""

    exit_code = Exit.USAGE


class CouldNotTell(ZeromatrixError):
    """Something other than the stack stood in the way: the row is `error`."""

    def __init__(self, message: str, phase: str = "") -> None:
        """`phase` is how far the probe had come, if one was running."""
        super().__init__(message)
        self.phase = phase


class StackFault(ZeromatrixError):
    """The stack is to blame: the row is `failed`."""

    exit_code = Exit.FAILED


class Unavailable(ZeromatrixError):
    """This machine lacks the device or the image: the session is skipped."""


class Interrupted(CouldNotTell):
    exit_code = Exit.INTERRUPTED


def suggest(word: str, valid: Iterable[str]) -> str:
    """The end of a message about a misspelt `word`."""
    choices = list(valid)
    nearest = get_close_matches(word.lower(), choices, n=1, cutoff=0.6)
    if nearest:
        return f"; did you mean {nearest[0]!r}?"
    more = ", ..." if len(choices) > 20 else ""
    return f"; choose from {', '.join(choices[:20])}{more}" if choices else "; none is defined"
