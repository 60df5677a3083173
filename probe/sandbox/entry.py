"""Puts a rank into its sandbox."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from zeromatrix.protocol.sandbox import WRITES_ADVICE, Sandbox

from ..base import imports
from ..base.reporter import Reporter
from ..base.stops import CouldNotTell, StackFault
from .diverting import divert
from .guards import Guards
from .overlay import Overlay
from .places import Places
from .refusing import REFUSAL, refuse


@contextlib.contextmanager
def sandboxed(sandbox: Sandbox, reporter: Reporter) -> Iterator[Guards]:
    """Enter it before any code of the workload. It holds from then on, also for the threads and processes started."""
    os.makedirs(sandbox.local, mode=0o700, exist_ok=True)
    for folder in (sandbox.upper, sandbox.staging, sandbox.temporary, sandbox.redirected, sandbox.segments):
        os.makedirs(folder, exist_ok=True)
    os.environ["TMPDIR"] = tempfile.tempdir = sandbox.temporary
    places = Places(sandbox)
    imports.cache_own_bytecode()

    def is_generated(path: str) -> bool:
        real = os.path.realpath(path)
        return os.path.lexists(sandbox.upper + real) or real.startswith(f"{os.path.realpath(sandbox.local)}/")

    imports.made_by_the_run.append(is_generated)
    if obstacle := divert(Overlay(sandbox, places), reporter.abort):
        unguarded = refuse(places, obstacle, reporter.abort)
        reporter.publish(refuses_writes=True)
        reporter.remark(f"writes can't be diverted here ({obstacle}), and {unguarded}")
    guards = Guards(places, Path(sandbox.redirected), not obstacle, reporter)
    try:
        with guards.taking_the_blame():
            yield guards
    except StackFault as fault:
        if obstacle and REFUSAL.search(str(fault)):
            raise CouldNotTell(f"a write may have been refused; {WRITES_ADVICE}. It said: {fault}") from fault
        raise
