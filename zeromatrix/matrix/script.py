"""A workload's `script`: the command that starts a training, with places that the cell fills in."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from zeromatrix.base.errors import suggest
from zeromatrix.base.secrets import remember_arguments
from zeromatrix.protocol.launching import LAUNCHER_MODULES

SPLIT_PLACEHOLDERS = ("micro_batch", "accumulation")
PLACEHOLDERS = ("ds_config", "stage", "output", *SPLIT_PLACEHOLDERS)
# A name in braces, which for the split may have a value. `${NAME}` is a variable, and is filled in elsewhere.
PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_][\w-]*)(?:=([^{}]*))?\}")
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
SCRIPT_SUFFIXES = (".py", ".sh")
CONFIG_OPTION = re.compile(r"--(deepspeed|ds)([_-]config)?([_-](file|path))?")
SHELL_WORDS = ("|", "||", "&&", "&", ";", ">", ">>", "<", "2>&1")


class Command(NamedTuple):
    variables: dict[str, str]
    # For a script that each rank runs as it is, the words after `python`; else a program and its arguments.
    words: list[str]
    is_python: bool


def parse(text: str) -> list[str]:
    """The words, without a plain `python` before a script. Raises ValueError with the cause."""
    try:
        # A line that was copied from a shell script may be continued with backslashes.
        words = shlex.split(re.sub(r"\\\r?\n|(?<=\s)\\(?=\s)", " ", text))
    except ValueError as error:
        raise ValueError(f"{text!r} can't be split into words: {str(error).lower()}") from error
    remember_arguments(words)
    variables, rest = _after_variables(words[1:] if words[:1] == ["env"] and "=" in "".join(words[1:2]) else words)
    is_python = bool(rest) and re.fullmatch(r"python[\d.]*", rest[0]) is not None
    after = rest[is_python:]
    after = after[1:] if after[:1] == ["-u"] else after  # the cell's output is never buffered
    if not after or after == ["-m"]:
        raise ValueError("it names no script; write the command that starts your training, as in `train.py ARGUMENTS`")
    has_option = after[0].startswith("-") and after[0] != "-m"
    if has_option and not is_python:
        raise ValueError(f"it starts with the option {after[0]}; start with the script or the program")
    words = [*variables, *(rest if has_option else after)]
    if shell := next((word for word in words if word in SHELL_WORDS), None):
        raise ValueError(f"{shell} needs a shell; leave it out, or write `bash -c '...'` around the line")
    for name, value in PLACEHOLDER.findall(" ".join(words)):
        if name in PLACEHOLDERS and value and not (name in SPLIT_PLACEHOLDERS and re.fullmatch(r"[1-9]\d{0,5}", value)):
            raise ValueError(
                f"{{{name}={value}}}: only {{micro_batch}} and {{accumulation}} take a value, a whole number above 0"
            )
        hint = suggest(name, PLACEHOLDERS)
        # Other words in braces may be the script's own, as in a prompt's template.
        if name not in PLACEHOLDERS and name.lower().replace("-", "_").startswith(
            ("ds_", "dsc", "stag", "output_d", "micro_b", "microb", "accum")
        ):
            raise ValueError(f"{{{name}}} is not filled in{hint}")
    return words


def _after_variables(words: Sequence[str]) -> tuple[list[str], list[str]]:
    at = next((at for at, word in enumerate(words) if not ASSIGNMENT.fullmatch(word)), len(words))
    return list(words[:at]), list(words[at:])


def command(words: Sequence[str], root: Path) -> Command:
    """What the words of `parse` stand for in that folder."""
    assignments, rest = _after_variables(words)
    variables, first = dict(word.split("=", 1) for word in assignments), rest[0]
    if first == "-m" and rest[1].startswith(LAUNCHER_MODULES):
        return Command(variables, ["python", *rest], False)
    if first == "-m" or first.endswith(".py"):
        return Command(variables, rest, True)
    if not (root / first).is_file():
        return Command(variables, rest, False)
    with (root / first).open("rb") as file:
        line = file.readline(256)
    is_program = line.startswith(b"\x7fELF") or Path(first).parent.name == "bin"
    if is_program and not first.endswith(".sh"):
        return Command(variables, [str(root / first), *rest[1:]], False)
    if b"python" in line or not (line.startswith(b"#!") or first.endswith(".sh")):
        return Command(variables, rest, True)
    # By its interpreter, as the file need not be executable.
    return Command(variables, [*(line[2:].decode().split() if line.startswith(b"#!") else ["bash"]), *rest], False)


def missing_file(words: Sequence[str], root: Path) -> str | None:
    """The script that the command starts with, if there is no such file."""
    rest = _after_variables(words)[1]
    first = rest[1] if rest[0] in ("bash", "sh") and rest[1:] else rest[0]
    is_file = first.endswith(SCRIPT_SUFFIXES) or first.startswith("./")
    return first if is_file and not re.search(r"\{\w+\}", first) and not (root / first).is_file() else None


def restart_words(text: str) -> list[str]:
    """The arguments that are added for a resumed run. Raises ValueError with the cause."""
    if not (words := parse(f"script.py {text}")[1:]):
        raise ValueError("it names no argument; write those that resume the script, as in `--resume {output}`")
    return words


def split_placeholders(words: Sequence[str]) -> dict[str, int]:
    """Those of the split that are there, each with the value that is written in it, or 0."""
    found = PLACEHOLDER.findall(" ".join(words))
    return {name: int(value or 0) for name, value in sorted(found) if name in SPLIT_PLACEHOLDERS}


def filled(words: Sequence[str], values: Mapping[str, str]) -> list[str]:
    """Word by word, so that a path with a space stays one argument."""
    return [PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), word) for word in words]


def workload_name(words: Sequence[str]) -> str:
    """A workload's name made from its script's, for one that the user has not named."""
    rest = _after_variables(words)[1]
    scripts = [PurePosixPath(word).stem for word in rest if word.endswith(SCRIPT_SUFFIXES) and "=" not in word]
    program = "-".join([PurePosixPath(rest[0]).name, *(word for word in rest[1:2] if word.isalpha())])
    stem = rest[1] if rest[0] == "-m" and not rest[1].startswith(LAUNCHER_MODULES) else next(iter(scripts), program)
    return re.sub(r"[^a-z0-9._-]+", "-", stem.lower()).lstrip("0123456789._-")[:64] or "script"
