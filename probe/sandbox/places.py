"""Which real places a run may change. Every other place is the user's."""

from __future__ import annotations

import os
import re
from pathlib import Path

from zeromatrix.protocol.sandbox import SHARED_MEMORY, Sandbox

SYSTEM = ("/dev", "/proc", "/sys")
# Each of these names a folder that holds nothing but a cache.
CACHE_VARIABLES = (
    *("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "HF_ASSETS_CACHE"),
    *("HF_XET_CACHE", "TRANSFORMERS_CACHE", "MODELSCOPE_CACHE", "TIKTOKEN_CACHE_DIR", "CCACHE_DIR"),
    *("TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "PYTORCH_KERNEL_CACHE_PATH"),
    *("CUDA_CACHE_PATH", "MIOPEN_CUSTOM_CACHE_DIR", "MIOPEN_USER_DB_PATH", "SYCL_CACHE_DIR", "NEO_CACHE_DIR"),
)
USER_CACHES = ("torch_extensions", "modelscope", "miopen", "libsycl_cache", "neo_compiler_cache", "ccache")
# Each library's home: its variable, its name among the user's caches, and the caches in it.
HOMES = (
    ("HF_HOME", "huggingface", ("hub", "datasets", "modules", "assets", "xet", "metrics", "evaluate")),
    ("TORCH_HOME", "torch", ("hub", "kernels")),
)
# People also point a home at a folder that holds their data. Only one with such a name is open as a whole.
NAMED_FOR_A_CACHE = re.compile(r"\.?(hf|hugging_?face|torch)([-_. ]?(home|cache))?", re.IGNORECASE)
SETTINGS_IN_A_HOME = ("token", "stored_tokens", "accelerate")


def library_caches() -> dict[str, bool]:
    """Whether each place is open. A cache that is not listed still works, but what a run adds to it is not kept."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    found = dict.fromkeys([*(f"{caches}/{name}" for name in USER_CACHES), "~/.triton", "~/.nv"], True)
    for variable, default, inner in HOMES:
        home = (os.environ.get(variable) or f"{caches}/{default}").rstrip("/")
        if NAMED_FOR_A_CACHE.fullmatch(os.path.basename(home)):
            found.update({home: True, **{f"{home}/{name}": False for name in SETTINGS_IN_A_HOME}})
        found.update({f"{home}/{name}": True for name in inner})
    found.update(dict.fromkeys(filter(None, map(os.environ.get, CACHE_VARIABLES)), True))
    return {os.path.expanduser(place): is_open for place, is_open in found.items()}


class Places:
    """Its paths are absolute and free of links. The innermost rule decides."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._shared = Path(sandbox.segments)
        self.rules = {os.path.realpath(place).rstrip("/"): is_open for place, is_open in library_caches().items()}
        project = Path(os.path.realpath(sandbox.project))
        self._project = str(project).rstrip("/")
        is_named = any(project.is_relative_to(os.path.realpath(place)) for place in sandbox.open)
        for places, is_open in (
            (SYSTEM, True),
            ([SHARED_MEMORY], False),
            ([sandbox.project], is_named),
            ([*sandbox.open, sandbox.diverted, sandbox.local], True),
        ):
            self.rules.update({os.path.realpath(place).rstrip("/"): is_open for place in places})
        self._leading_to_open = {
            str(parent) for place, is_open in self.rules.items() if is_open for parent in Path(place).parents
        }

    def rule(self, folder: str, name: str) -> bool | None:
        """Whether that entry is open, or None if it is as its folder."""
        path = f"{folder}/{name}"
        if folder == SHARED_MEMORY and path not in self.rules:
            # Other processes must find a segment under its name, so those that this run makes are real.
            return not os.path.lexists(path) or (self._shared / name).exists() or None
        return self.rules.get(path)

    def is_open(self, path: str) -> bool:
        while path:
            path, _, name = path.rpartition("/")
            if (rule := self.rule(path, name)) is not None:
                return rule
        return self.rules.get("", False)

    def leads_to_open(self, path: str) -> bool:
        return path in self._leading_to_open

    def holds_project(self, path: str) -> bool:
        return self._project.startswith(f"{path}/") and not self.rules[self._project]

    def note_new(self, path: str) -> None:
        """Called before `path` is made. The node removes the segments that are noted here, once the job has ended."""
        folder, _, name = path.rpartition("/")
        if folder == SHARED_MEMORY and path not in self.rules and not self.leads_to_open(path):
            (self._shared / name).touch()
