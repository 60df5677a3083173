"""Spares Inductor the work on its C++ header for a kernel that is already built."""

from __future__ import annotations

import os
from typing import Any

from ..base.patching import when_imported, wrap


def skip_for_built_kernels() -> None:
    """It preprocesses the header, which takes a second, before it looks for the kernel's library."""
    library = ""

    def write(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal library
        key, source = original(*args, **kwargs)
        if source.endswith(".cpp"):
            library = f"{source.removesuffix('.cpp')}.so"
        return key, source

    def precompile(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Should another thread's kernel be meant, that one is only built more slowly.
        return None if os.path.exists(library) else original(*args, **kwargs)

    def patch(codecache: Any) -> None:
        if hasattr(codecache, "_precompile_header"):
            wrap(codecache, "write", write)
            wrap(codecache, "_precompile_header", precompile)

    when_imported("torch._inductor.codecache", patch)
