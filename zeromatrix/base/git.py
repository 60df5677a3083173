"""Quick questions to a local git repository."""

import os
import subprocess
from collections.abc import Iterable
from pathlib import Path

from zeromatrix.base.errors import CouldNotTell
from zeromatrix.base.text import one_line


def git_variables() -> dict[str, str]:
    """No prompt, no write to the user's index, and no repository forced on us by a git hook."""
    kept = {
        name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
    }
    return {**kept, "GIT_TERMINAL_PROMPT": "0", "GIT_OPTIONAL_LOCKS": "0"}


def git(folder: Path, *arguments: str, **variables: str) -> str:
    try:
        done = subprocess.run(
            ["git", "-C", folder, *arguments],
            env=git_variables() | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    except FileNotFoundError as error:
        raise CouldNotTell("git is not installed") from error
    if done.returncode:
        raise CouldNotTell(f"git {arguments[0]} in {folder}: {one_line(done.stderr.decode(errors='replace'))}")
    return os.fsdecode(done.stdout).rstrip("\n")


def top_level(folder: Path) -> Path | None:
    return next((parent for parent in (folder, *folder.parents) if (parent / ".git").exists()), None)


def repository(folder: Path) -> Path:
    """The top of the project that `folder` lies in."""
    return top_level(folder) or folder


def ignored(folder: Path, paths: Iterable[Path]) -> set[Path]:
    """Those of `paths` that the repository of `folder` ignores."""
    top = top_level(folder)
    inside = [str(path) for path in paths if top and path.is_relative_to(top)]
    if not inside:
        return set()
    listed = git(folder, "ls-files", "-z", "--full-name", "--others", "--ignored", "--exclude-standard", "--", *inside)
    return {repository(folder) / name for name in listed.split("\0") if name}
