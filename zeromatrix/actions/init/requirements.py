"""Chooses the entries of `install` among a repository's requirements, project and lock files."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from zeromatrix.base.errors import UsageError
from zeromatrix.matrix import requirement_files
from zeromatrix.matrix.requirement_files import LOCK_FILE, PROJECT_FILE

REQUIREMENTS_FILE = re.compile(r".*requirements.*\.txt")
# The extras and groups under which projects keep DeepSpeed.
USUAL_EXTRAS = ("deepspeed", "train", "training")


def entries(root: Path, names: Sequence[str], needs_deepspeed: bool = True) -> list[str]:
    """Empty if no file says what the project needs."""
    files = sorted(filter(_lists_packages, names), key=_most_telling_first)
    main = [name for name in files if "/" not in name and not re.search("docs?|dev|test|lint", name)]
    if whole := next((entry for name in main for entry in _with_deepspeed(root, name)), None):
        return [whole]
    beside = [entry for name in files if name not in main for entry in _with_deepspeed(root, name)]
    if not (main := [name for name in main if _packages(root, name)]):
        return beside[:1]
    own = [entry for entry in beside if "deepspeed" in PurePosixPath(entry).name.lower()]
    return [_entry(main[0]), *(own[:1] or ["deepspeed"]) * needs_deepspeed]


def _lists_packages(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (LOCK_FILE, PROJECT_FILE, REQUIREMENTS_FILE))


def _most_telling_first(name: str) -> tuple[int, bool, bool, bool]:
    is_project = PROJECT_FILE.fullmatch(name) and not name.endswith(".cfg")
    return name.count("/"), not LOCK_FILE.fullmatch(name), not is_project, name != "requirements.txt"


def _entry(name: str) -> str:
    return name if PROJECT_FILE.fullmatch(name) else f"-r {name}"


def _packages(root: Path, name: str) -> list[str]:
    with contextlib.suppress(UsageError):
        listing = requirement_files.read(requirement_files.named_file(name), root)
        return [each.requirement.text.lower() for each in listing.packages]
    return []


def _with_deepspeed(root: Path, name: str) -> Iterator[str]:
    """Its own text counts too, so that a file with a fault is taken and the fault is then named."""
    if not _packages(root, name):
        if not PROJECT_FILE.fullmatch(name) and b"deepspeed" in (root / name).read_bytes().lower():
            yield _entry(name)
        return
    for each in (name, *(f"{name}[{extra}]" for extra in USUAL_EXTRAS if name.endswith(".toml"))):
        if any(text.startswith("deepspeed") or "/deepspeed" in text for text in _packages(root, each)):
            yield _entry(each)
