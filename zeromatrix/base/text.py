"""Keeps outside text from being read as a terminal code, Markdown or a formula, and words counts and lists."""

import functools
import re
from collections.abc import Sequence

from zeromatrix.base.secrets import mask, mask_addresses

CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
FORMULA_START = ("=", "+", "-", "@", "\t", "\r", "'")
LINE_LENGTH = 500


def displayed(text: str) -> str:
    """Removes control codes, and the logins and tokens in addresses. Other secrets were masked in the record."""
    return mask_addresses(CONTROL.sub("", text))


@functools.lru_cache(1 << 12)
def displayed_line(text: str) -> str:
    line = " ".join(displayed(text).split())
    return line if len(line) <= LINE_LENGTH else line[: LINE_LENGTH - 3] + "..."


def printable(text: str) -> str:
    """Removes control codes and secrets from free text, such as a program's output or an exception's message."""
    return mask(CONTROL.sub("", text))


def one_line(text: str) -> str:
    return displayed_line(printable(text))


@functools.lru_cache(1 << 12)
def markdown(text: str, whole: bool = False) -> str:
    line = " ".join(displayed(text).split()) if whole else displayed_line(text)
    return re.sub(r"([\\`*_\[\]<>|&~#$@:])", r"\\\1", line)


def to_spreadsheet(text: str) -> str:
    return f"'{text}" if text.startswith(FORMULA_START) else text


def from_spreadsheet(text: str) -> str:
    return text[1:] if text.startswith("'") and text[1:].startswith(FORMULA_START) else text


def counted(number: int, noun: str) -> str:
    plural = "axes" if noun == "axis" else f"{noun}s"
    return f"{number} {noun if number == 1 else plural}"


def some(names: Sequence[str], shown: int = 3) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
