"""Puts a rank into its sandbox."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator

from zeromatrix.protocol.sandbox import Sandbox

from ..base import imports
from ..base.reporter import Reporter
from ..base.stops import NotMeasured
from . import landlock
from .diverting import divert
from .guards import Guards
from .places import SandboxPlaces
from .shortcut import read_untraced

NEEDS_A_TRACER = (
    "nothing was run, as this machine can't keep a run from changing your files and services ({}). "
    "It must let a process trace its own children; docs/isolation.md says how"
)


@contextlib.contextmanager
def sandboxed(
    sandbox: Sandbox, reporter: Reporter, *, spares_the_rank: bool = False, runs_users_code: bool = True
) -> Iterator[Guards]:
    """Enter it before any code of the workload. It holds from then on, also for the threads and processes started.

    With `spares_the_rank`, the workload is a child of this process, and its signals don't reach this one.
    """
    os.makedirs(sandbox.local, mode=0o700, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        os.symlink(reporter.folder, sandbox.owner)
    folders = (sandbox.upper, sandbox.staging, sandbox.temporary, sandbox.redirected, sandbox.segments)
    for folder in (*folders, *sandbox.ours):
        os.makedirs(folder, exist_ok=True)
    os.environ["TMPDIR"] = tempfile.tempdir = sandbox.temporary
    places = SandboxPlaces(sandbox)
    imports.cache_own_bytecode()

    def is_generated(path: str) -> bool:
        real = os.path.realpath(path)
        return os.path.lexists(sandbox.upper + real) or real.startswith(f"{os.path.realpath(sandbox.local)}/")

    imports.made_by_the_run.append(is_generated)
    obstacle = divert(sandbox, places, reporter, spares_the_rank)
    if obstacle and runs_users_code:
        raise NotMeasured(NEEDS_A_TRACER.format(obstacle))
    if not obstacle:
        landlock.allow_writes_only_under(places.really_written())
        read_untraced(sandbox)
    guards = Guards(sandbox, places, reporter)
    with guards.taking_the_blame():
        yield guards
