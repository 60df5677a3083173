"""Tells a fault of the machine from one of the stack."""

from __future__ import annotations

import re

# Errors that a stack raises, but that are the fault of the machine or of matrix.yaml.
NOT_THE_STACK = re.compile(
    r"No space left on device|Disk quota exceeded|address already in use|EADDRINUSE|InvalidCxxCompiler"
    r"|No working C\+\+ compiler|Failed to find C compiler|Command '\['which', '[^']*'\]' returned"
    r"|Ninja is required|c\+\+: not found"
    r"|Python\.h: No such file|can't allocate memory|^MemoryError|zeromatrix: can't start|InvalidBackend"
    r"|We couldn't connect to 'http|LocalEntryNotFoundError|GatedRepoError|You are trying to access a gated repo",
    re.IGNORECASE,
)
