"""The orchestrator's part of a job's sandbox: its places, and what it reports."""

import atexit
import functools
import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

from zeromatrix.base import locks
from zeromatrix.base.files import digest
from zeromatrix.base.secret_files import remember_file
from zeromatrix.probing.leftovers import local_folder
from zeromatrix.protocol.addresses import is_address
from zeromatrix.protocol.sandbox import Preprocessing, Sandbox, Topic


def new_sandbox(
    project: Path,
    writes: Sequence[str],
    scratch: Path,
    ours: Iterable[Path | None],
    *,
    preprocessing: Preprocessing,
    spans_nodes: bool = False,
) -> Sandbox:
    own_folders = [scratch, *filter(None, ours), preprocessing.folder, preprocessing.cuts]
    return Sandbox(
        project=str(project),
        named=[str(project / os.path.expanduser(entry)) for entry in writes if not is_address(entry)],
        addresses=list(filter(is_address, writes)),
        ours=list(map(str, own_folders)),
        diverted=str(scratch / "diverted"),
        local=local_folder(scratch),
        spans_nodes=spans_nodes,
        preprocessing=preprocessing,
    )


@functools.cache
def _scratch_of_the_command() -> Path:
    held = ExitStack()
    atexit.register(held.close)
    return held.enter_context(locks.scratch_folder())


def preprocessing_of(workload: str, side: object, trusts_the_cache: bool) -> Preprocessing:
    """Runs share what `datasets` computes if their `side` is equal, as JSON."""
    folder = _scratch_of_the_command() / digest(workload)
    return Preprocessing(str(folder / digest(side)), str(folder / "cuts"), trusts_the_cache)


def remember_secrets(job_folder: Path) -> None:
    """Those in the files that the job has read. Call it before any of the job's output is masked."""
    for file in Topic.SECRET_FILES.entries(job_folder):
        remember_file(Path(file))
