"""Removes what a job has left on a node's own disk and in its shared memory. Run as a module, it clears one folder."""

import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

from zeromatrix.base.files import digest
from zeromatrix.base.process import LastWill
from zeromatrix.protocol.sandbox import OWNER, SEGMENTS, SHARED_MEMORY

# Below a longer one, the names of multiprocessing's sockets would not fit.
LONGEST_TEMPORARY_FOLDER = 50
PREFIX, DIGITS = "zeromatrix-", 10


def _temporary_folder() -> str:
    temporary = tempfile.gettempdir()
    return "/tmp" if len(os.fsencode(temporary)) > LONGEST_TEMPORARY_FOLDER else temporary


def local_folder(scratch: Path) -> str:
    """On each node's own disk, for the jobs of that scratch folder."""
    return f"{_temporary_folder()}/{PREFIX}{digest(str(scratch))[:DIGITS]}"


def clear_node(local: str) -> None:
    """Ranks are ended before their own cleaning up, which would remove semaphores and temporary files."""
    if not local:
        return
    with contextlib.suppress(OSError):
        for name in os.listdir(Path(local, SEGMENTS)):
            segment = Path(SHARED_MEMORY, name)
            shutil.rmtree(segment, ignore_errors=True)
            with contextlib.suppress(OSError):
                segment.unlink()
    shutil.rmtree(local, ignore_errors=True)


def clearing(local: str) -> LastWill | None:
    """For the guard of a job's ranks, which outlives a zeromatrix that is killed."""
    package_parent = Path(__file__).resolve().parents[2]
    return LastWill([sys.executable, "-m", __name__, local], str(package_parent)) if local else None


def clear_abandoned() -> None:
    """For jobs whose guards were killed too. Taking a scratch folder has removed theirs, which they still link to."""
    for local in Path(_temporary_folder()).glob(PREFIX + "[0-9a-f]" * DIGITS):
        with contextlib.suppress(OSError):
            is_ours = local.lstat().st_uid == os.getuid() and not local.is_symlink()
            if is_ours and (local / OWNER).is_symlink() and not (local / OWNER).exists():
                clear_node(str(local))


if __name__ == "__main__":
    clear_node(sys.argv[1])
