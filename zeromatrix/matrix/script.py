"""A workload's `script`: a command line for the cell's Python, with places that the cell fills in."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from zeromatrix.base.errors import suggest
from zeromatrix.base.secrets import remember_arguments

SPLIT_PLACEHOLDERS = ("micro_batch", "accumulation")
PLACEHOLDERS = ("ds_config", "stage", "output", *SPLIT_PLACEHOLDERS)
# A name in braces, which for the split may have a value. `${NAME}` is a variable, and is filled in elsewhere.
PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_][\w-]*)(?:=([^{}]*))?\}")
LAUNCHERS = ("deepspeed", "ds", "torchrun", "accelerate", "mpirun", "srun", "bash", "sh")
LAUNCHER_MODULES = ("torch.distributed.", "accelerate.commands.", "deepspeed.launcher.")
CONFIG_OPTION = re.compile(r"--(deepspeed|ds)([_-]config)?([_-](file|path))?")
SHELL_WORDS = ("|", "||", "&&", "&", ";", ">", ">>", "<", "2>&1")


def parse(text: str) -> list[str]:
    """The words after `python`. Raises ValueError with the cause."""
    try:
        # A line that was copied from a shell script may be continued with backslashes.
        words = shlex.split(re.sub(r"\\\r?\n|(?<=\s)\\(?=\s)", " ", text))
    except ValueError as error:
        raise ValueError(f"{text!r} can't be split into words: {str(error).lower()}") from error
    remember_arguments(words)
    if words and re.fullmatch(r"python[\d.]*", words[0]):
        words = [*words[1:]]
    if words[:1] == ["-u"]:  # the cell's output is never buffered
        words = words[1:]
    if not words or words == ["-m"]:
        raise ValueError("it names no script; write FILE.py or -m MODULE, and then its arguments")
    if PurePosixPath(words[0]).name in LAUNCHERS or (words[0] == "-m" and words[1].startswith(LAUNCHER_MODULES)):
        raise ValueError("start with the Python file, not with a launcher: the cell starts the ranks, as `ranks` says")
    if re.match(r"\w+=", words[0]):
        raise ValueError(f"{words[0].partition('=')[0]} belongs under `env`: no shell runs this line")
    if words[0].startswith("-") and words[0] != "-m":
        raise ValueError(f"Python's option {words[0]} is not taken here; start with FILE.py or -m MODULE")
    if shell := next((word for word in words if word in SHELL_WORDS), None):
        raise ValueError(f"{shell} needs a shell, and none runs this line")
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
    stem = words[1] if words[0] == "-m" else PurePosixPath(words[0]).stem
    return re.sub(r"[^a-z0-9._-]+", "-", stem.lower()).lstrip("0123456789._-")[:64] or "script"
