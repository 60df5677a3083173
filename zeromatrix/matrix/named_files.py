"""The files that a command names, found without running it."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from zeromatrix.protocol.stages import DDP, FSDP2, USUAL_STAGE, Stage

LARGEST_NAMED_FILE, LARGEST_RECIPE = 64 << 20, 1 << 20
RECIPES = (".yaml", ".yml", ".toml", ".sh")
STAGE = re.compile(
    r"""("stage"\s*:\s*|zero[_-]?(?:stage[\s:=_]*)?|deepspeed_stage_)([0-3])(?![\d.]\d)""", re.IGNORECASE
)
USES_DEEPSPEED = re.compile(
    r"^(import|from) deepspeed|DeepSpeed(Plugin|Strategy)\(|deepspeed\s*=\s*[\"'{]", re.MULTILINE
)
FILE_NAME = re.compile(r"[\w./+@-]+\.\w{1,6}\b")


def named_files(words: Iterable[str], folder: Path) -> list[Path]:
    """Those among `words`, and those that a recipe or a shell script among them names in turn."""
    found = list(_files((word.rpartition("=")[2] for word in words), folder))
    for file in found.copy():
        if file.suffix.lower() in RECIPES and file.stat().st_size <= LARGEST_RECIPE:
            found += _files(FILE_NAME.findall(_code(file)), folder)
    return list(dict.fromkeys(found))


def guessed_stage(words: Sequence[str], folder: Path) -> Stage:
    """From a command's configs, recipes and scripts, or from a preset such as `zero3`."""
    small = [file for file in named_files(words, folder) if file.stat().st_size <= LARGEST_RECIPE]
    configs_first = sorted(small, key=lambda file: file.suffix.lower() != ".json")
    for text in (*map(_code, configs_first), " ".join(words)):
        if found := STAGE.search(text):
            return int(found[2])
    # A program may only offer an engine, as an option that the command doesn't give.
    code = " ".join(_code(file) for file in small if file.suffix == ".py")
    asked = " ".join([*words, *(_code(file) for file in small if file.suffix.lower() in RECIPES)]).lower()
    if "deepspeed" in asked or USES_DEEPSPEED.search(code):
        return USUAL_STAGE
    if "fsdp" in asked or "fully_shard(" in code:
        return FSDP2
    return USUAL_STAGE if "{stage}" in asked else DDP


def _code(file: Path) -> str:
    with contextlib.suppress(OSError):
        return re.sub(r"(?m)(^|\s)#.*", "", file.read_text("utf-8", "replace"))
    return ""


def _files(names: Iterable[str], folder: Path) -> Iterator[Path]:
    for name in names:
        with contextlib.suppress(OSError, ValueError):  # not a path at all
            path = (folder / name).resolve()
            if path.is_file() and path.stat().st_size <= LARGEST_NAMED_FILE:
                yield path
