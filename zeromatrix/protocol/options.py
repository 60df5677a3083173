"""The options by which a script is told its batch size and its accumulation, known by their names."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

BATCH = re.compile(r"(?!.*(eval|val|test))(.*[._])?(batch(_?size)?|bsz?|b|micro(_batch)?)(_per_\w+)?")
ACCUMULATION = re.compile(r"(?!.*eval)(.*accum.*|(.*[._])?(acc(_steps)?|gas|update_freq))")


class Option(NamedTuple):
    """One with a whole number, in a command."""

    name: str
    value: int
    # The number of the word that has the value, and what stands before it there.
    at: int
    prefix: str


def tidied(name: str) -> str:
    return name.lstrip("-").replace("-", "_").lower()


def is_for_the_split(name: str) -> bool:
    return bool(BATCH.fullmatch(name) or ACCUMULATION.fullmatch(name))


def in_words(words: Sequence[str]) -> Iterator[Option]:
    """As `--name 4`, `--name=4` or `name=4`."""
    for at, word in enumerate(words[1:], 1):
        name, equals, value = word.rpartition("=")
        name = name if equals else words[at - 1]
        if value.isascii() and value.isdigit() and (equals or name.startswith("-")):
            yield Option(tidied(name), int(value), at, f"{name}=" if equals else "")


def dumps(options: Mapping[str, int]) -> str:
    return ",".join(f"{name}={value}" for name, value in sorted(options.items()))


def loads(text: str) -> dict[str, int]:
    return {name: int(value) for name, _, value in (part.partition("=") for part in text.split(",") if part)}
