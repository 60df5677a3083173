"""One file for each switch that changes what the workload does. It has a function `apply(patches)`."""

from __future__ import annotations

import importlib
import importlib.util

from zeromatrix.protocol.changes import Changes

from ..base.patching import Patches


def apply(changes: Changes, patches: Patches) -> None:
    """Call it before the workload is loaded. A switch without a file is for the trace or the orchestrator."""
    for switch in changes.applied:
        name = f"{__name__}.{switch.replace('-', '_')}"
        if importlib.util.find_spec(name):
            importlib.import_module(name).apply(patches)
