"""The files that a command names, found without running it."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

LARGEST_NAMED_FILE, LARGEST_RECIPE = 64 << 20, 1 << 20
RECIPES = (".yaml", ".yml", ".toml", ".sh")
FILE_NAME = re.compile(r"[\w./+@-]+\.\w{1,6}\b")


def named_files(words: Iterable[str], folder: Path) -> list[Path]:
    """Those among `words`, and those that a recipe or a shell script among them names in turn."""
    found = list(_files((word.rpartition("=")[2] for word in words), folder))
    for file in found.copy():
        if file.suffix.lower() in RECIPES and file.stat().st_size <= LARGEST_RECIPE:
            found += _files(FILE_NAME.findall(without_comments(file)), folder)
    return list(dict.fromkeys(found))


def without_comments(file: Path) -> str:
    with contextlib.suppress(OSError):
        return re.sub(r"(?m)(^|\s)#.*", "", file.read_text("utf-8-sig", "replace"))
    return ""


def _files(names: Iterable[str], folder: Path) -> Iterator[Path]:
    for name in names:
        with contextlib.suppress(OSError, ValueError):  # not a path at all
            path = (folder / name).resolve()
            if path.is_file() and path.stat().st_size <= LARGEST_NAMED_FILE:
                yield path
