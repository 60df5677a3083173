"""Gets the tests/ folder that belongs to a stack's DeepSpeed; the released package has none."""

import shutil
from pathlib import Path

from packaging.version import Version

from zeromatrix.base import locks
from zeromatrix.base.errors import CouldNotTell, StackFault
from zeromatrix.base.files import cache_folder, digest
from zeromatrix.base.log import Log
from zeromatrix.base.secrets import expand_address, without_credentials
from zeromatrix.environment import indexes, remotes
from zeromatrix.matrix.requirements import is_address
from zeromatrix.matrix.schema import Unit
from zeromatrix.tasks.task import Task

UPSTREAM = "https://github.com/deepspeedai/DeepSpeed.git"


def checkout(task: Task, unit: Unit, installed: str | None, log: Log, reuse: bool) -> Path:
    """The folder that holds tests/."""
    root, source, ref = task.matrix.root, unit.source, unit.ref
    package = task.stack.find("deepspeed", root)
    if source is None and package and package.requirement.git:
        source, ref = package.requirement.git[0], ref or package.requirement.git[1]
    elif source is None and package and package.requirement.path and package.requirement.local(root).is_dir():
        source = package.requirement.path
    source = indexes.complete(expand_address(source or UPSTREAM), "unit.source").removeprefix("git+")
    if not is_address(source):
        folder = (root / Path(source).expanduser()).resolve()
    elif ref is None and installed is None:
        raise CouldNotTell("the stack has no DeepSpeed whose tag could give the tests; set unit.ref")
    else:
        folder = _fetched(source, ref or f"v{Version(installed or '0').base_version}", log, reuse or ref is None)
    if not (folder / "tests" / "unit").is_dir():
        raise CouldNotTell(f"{without_credentials(source)} has no tests/unit folder")
    return folder


def _fetched(address: str, ref: str, log: Log, reuse: bool) -> Path:
    try:
        commit = remotes.resolve(address, ref, log, reuse).commit
    except StackFault as error:
        raise CouldNotTell(f"{error}; set unit.source or unit.ref") from error
    folder = cache_folder() / "tests" / digest([without_credentials(address), commit])
    with locks.locked(folder.with_suffix(".lock")):
        if folder.is_dir():
            return folder
        with locks.scratch_folder() as scratch:
            clone = scratch / "clone"
            # A server hands out one commit only by its whole id.
            wanted = ["--depth=1", "origin", commit] if len(commit) == 40 else ["origin"]
            for arguments in (
                ["init", "--quiet", str(clone)],
                ["-C", str(clone), "remote", "add", "origin", "--", address],
                ["-C", str(clone), "sparse-checkout", "set", "--no-cone", "/tests/", "/version.txt"],
                ["-C", str(clone), "fetch", "--quiet", "--filter=blob:none", *wanted],
                ["-C", str(clone), "checkout", "--quiet", commit],
            ):
                remotes.git(address, arguments, log)
            shutil.rmtree(clone / ".git")
            clone.rename(folder)
    return folder


def version_note(folder: Path, installed: str | None) -> str:
    stated = folder / "version.txt"
    if installed is None or not stated.is_file():
        return ""
    version = stated.read_text(errors="replace").strip()
    return (
        "" if version == Version(installed).base_version else f"the tests are of DeepSpeed {version}, not {installed}"
    )
