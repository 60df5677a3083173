"""Which real places a run may change. Every other place is the user's."""

from __future__ import annotations

import os
from pathlib import Path

from zeromatrix.protocol.sandbox import SHARED_MEMORY, Sandbox

SYSTEM = ("/dev", "/proc")
# These lie in SYSTEM, but hold other jobs' files, or the settings of the whole machine.
NOT_SYSTEM = (SHARED_MEMORY, "/dev/mqueue", "/proc/sys", "/proc/sysrq-trigger")
# Each variable that names a folder of downloads.
DOWNLOAD_VARIABLES = (
    *("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE", "HF_XET_CACHE"),
    "HF_DATASETS_DOWNLOADED_DATASETS_PATH",
)


def download_caches() -> list[str]:
    """Where Hugging Face and torch keep what they download. A download to another place is discarded with the run."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    hugging_face = os.environ.get("HF_HOME") or f"{caches}/huggingface"
    datasets = os.environ.get("HF_DATASETS_CACHE") or f"{hugging_face}/datasets"
    torch = os.environ.get("TORCH_HOME") or f"{caches}/torch"
    folders = [f"{hugging_face}/hub", f"{hugging_face}/xet", f"{datasets}/downloads", f"{torch}/hub/checkpoints"]
    folders += filter(None, map(os.environ.get, DOWNLOAD_VARIABLES))
    return [os.path.realpath(os.path.expanduser(folder)) for folder in folders]


def _real(place: str) -> str:
    return os.path.realpath(place).rstrip("/")


class SandboxPlaces:
    """Its paths are absolute and free of links. The innermost rule decides."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._segments = Path(sandbox.segments)
        self._project = _real(sandbox.project)
        self._named = [_real(place) for place in sandbox.named]
        self._ours = [_real(place) for place in (*sandbox.ours, sandbox.diverted, sandbox.local)]
        self._downloads = download_caches()
        self.rules = {
            **dict.fromkeys(SYSTEM, True),
            **dict.fromkeys(map(_real, NOT_SYSTEM), False),
            self._project: any(_lies_in(self._project, place) for place in (*self._named, *self._ours)),
            **dict.fromkeys([*self._named, *self._ours], True),
        }
        leading = [Path(place).parents for place, is_open in self.rules.items() if is_open]
        leading += [Path(cache, "entry").parents for cache in self._downloads]
        self._leading_to_open = {str(parent) for parents in leading for parent in parents}

    def rule(self, folder: str, name: str) -> bool | None:
        """Whether that entry is open, or None if it is as its folder."""
        path = f"{folder}/{name}"
        if folder == SHARED_MEMORY and path not in self.rules:
            # Other processes must find a segment under its name, so those that this run makes are real.
            return not os.path.lexists(path) or (self._segments / name).exists() or None
        return self.rules.get(path)

    def is_open(self, path: str) -> bool:
        while path:
            path, _, name = path.rpartition("/")
            if (rule := self.rule(path, name)) is not None:
                return rule
        return self.rules.get("", False)

    def is_named(self, path: str) -> bool:
        """Whether `writes` has it."""
        return any(_lies_in(path, place) for place in self._named)

    def is_download_cache(self, path: str) -> bool:
        return any(_lies_in(path, cache) for cache in self._downloads)

    def leads_to_open(self, path: str) -> bool:
        return path in self._leading_to_open

    def holds_project(self, path: str) -> bool:
        return self._project.startswith(f"{path}/") and not self.rules[self._project]

    def really_written(self) -> list[str]:
        """Every folder in which the kernel may be asked to change something. A named place itself may be replaced."""
        return [*SYSTEM, _real(SHARED_MEMORY), *self._ours, *self._downloads, *map(os.path.dirname, self._named)]

    def note_new(self, path: str) -> None:
        """Called before `path` is made. The node removes the segments that are noted here, once the job has ended."""
        folder, _, name = path.rpartition("/")
        is_segment = folder == SHARED_MEMORY and path not in self.rules and not self.leads_to_open(path)
        if is_segment:
            (self._segments / name).touch()


def _lies_in(path: str, folder: str) -> bool:
    return path == folder or path.startswith(f"{folder}/")
