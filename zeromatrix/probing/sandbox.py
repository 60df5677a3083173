"""The orchestrator's part of a job's sandbox: its places, and clearing what the job left on a node."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from zeromatrix.base.files import digest
from zeromatrix.protocol.sandbox import SEGMENTS, SHARED_MEMORY, Sandbox

# Below a longer one, the names of multiprocessing's sockets would not fit.
LONGEST_TEMPORARY_FOLDER = 50


def local_folder(scratch: Path) -> str:
    """On each node's own disk, for the jobs of that scratch folder."""
    temporary = tempfile.gettempdir()
    if len(os.fsencode(temporary)) > LONGEST_TEMPORARY_FOLDER:
        temporary = "/tmp"
    return f"{temporary}/zeromatrix-{digest(str(scratch))[:10]}"


def new_sandbox(project: Path, writes: Iterable[str], scratch: Path, ours: Iterable[Path | None]) -> Sandbox:
    named = [project / os.path.expanduser(place) for place in writes]
    places = [str(place) for place in (*named, scratch, *ours) if place]
    return Sandbox(str(project), places, diverted=str(scratch / "diverted"), local=local_folder(scratch))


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
