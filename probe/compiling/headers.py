"""Has Inductor precompile its C++ header only where that pays, by its own option."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ..base.patching import when_imported

USERS_CHOICE = "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS"


def precompile_only_for_new_kernels(*, has_few_kernels: bool) -> None:
    """That takes every process some seconds, also for kernels that are built, and the sandbox discards the result."""

    def configure(options: Any) -> None:
        if USERS_CHOICE in os.environ or not hasattr(options, "cpp_cache_precompile_headers"):
            return
        if has_few_kernels or _has_built_kernels():
            options.cpp_cache_precompile_headers = False

    when_imported("torch._inductor.config", configure)


def _has_built_kernels() -> bool:
    cache = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    return cache is not None and any(Path(cache).glob("*/*.main.so"))
