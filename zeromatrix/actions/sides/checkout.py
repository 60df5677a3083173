"""A git ref's files in a scratch folder. The user's repository is only read."""

from pathlib import Path

from zeromatrix.base.errors import CouldNotTell, UsageError
from zeromatrix.base.git import git
from zeromatrix.protocol.sandbox import STAND_IN

SUBMODULE = "160000"


def check_out(repository: Path, ref: str, tree: Path, left_out: Path) -> None:
    """What git doesn't track, such as data and models, is linked in from the working tree; so are submodules.

    A run sees each of those links as the file or folder itself.
    """
    try:
        commit = git(repository, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")
    except CouldNotTell:
        raise UsageError(f"{ref!r} is no branch, tag or commit of this repository; fetch it first") from None
    tree.mkdir()
    index = {"GIT_INDEX_FILE": f"{tree}.index"}
    git(repository, "read-tree", commit, **index)
    git(repository, "checkout-index", "--all", f"--prefix={tree}/", **index)
    staged = git(repository, "ls-files", "--stage", "-z", **index).split("\0")
    submodules = [entry.partition("\t")[2] for entry in staged if entry.startswith(SUBMODULE)]
    for name in submodules:
        (tree / name).rmdir()
    for name in (*submodules, *filter(None, git(repository, "ls-files", "--others", "--directory", "-z").split("\0"))):
        source, link = repository / name, tree / name
        if source != left_out and source.name != "__pycache__" and not (link.exists() or link.is_symlink()):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(f"{STAND_IN}{source}")
