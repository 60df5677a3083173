"""What a training job may change, and where its other changes go."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

SHARED_MEMORY = "/dev/shm"
# A link whose target starts like this leads where it would without it, but a run sees the target itself in its place.
STAND_IN = "/./././."
# The sandbox's own entries among the diverted files: see probe/sandbox/overlay.py and probe/network/uploads.py.
ORIGIN, REMOVED, UPLOADS = ".zeromatrix-origin", ".zeromatrix-removed", ".zeromatrix-uploads"
# In a job's local folder: an empty file for each segment that it has made in SHARED_MEMORY, and a link to its folder.
SEGMENTS, OWNER = "shm", "owner"
WRITES_ADVICE = "If a run may change it, name it under `writes` (or --writes)"


class Topic(Enum):
    """A folder in the job's folder, with a file for each entry."""

    # What the run tried to do outside itself, and was told that it had done.
    DISCARDED = "discarded"
    # Files that it has read, and whose names suggest passwords.
    SECRET_FILES = "secret-files"
    REMARKS = "remarks"

    def entries(self, job_folder: Path) -> list[str]:
        texts = []
        with contextlib.suppress(FileNotFoundError):
            texts = [os.fsdecode(file.read_bytes()) for file in (job_folder / self.value).iterdir()]
        return sorted(filter(None, texts))


@dataclass(frozen=True)
class Preprocessing:
    """Where `datasets` keeps what it computes. It lasts as long as the command."""

    # For the runs of this side alone.
    folder: str
    # For every side: how many rows each slow step was cut to.
    cuts: str
    # Whether what the user's real runs have computed is taken as it is.
    trusts_the_cache: bool


@dataclass(frozen=True)
class Sandbox:
    project: str
    # The files and folders, and the addresses, that `writes` names.
    named: list[str]
    addresses: list[str]
    # The folders of zeromatrix's own that the job writes into.
    ours: list[str]
    # Holds the job's changes to all else, and is shared by its nodes. A job that is given an earlier one's sees those.
    diverted: str
    # The job's folder on each node's own disk.
    local: str
    spans_nodes: bool
    preprocessing: Preprocessing

    @staticmethod
    def from_json(fields: dict[str, Any]) -> Sandbox:
        return Sandbox(**{**fields, "preprocessing": Preprocessing(**fields["preprocessing"])})

    @property
    def upper(self) -> str:
        return f"{self.diverted}/files"

    @property
    def staging(self) -> str:
        return f"{self.diverted}/staging"

    @property
    def redirected(self) -> str:
        """For what libraries are told to write elsewhere."""
        return f"{self.diverted}/redirected"

    @property
    def uploads(self) -> str:
        """Among the diverted files, so that a resumed run gets them too."""
        return f"{self.upper}/{UPLOADS}"

    @property
    def temporary(self) -> str:
        return f"{self.local}/t"  # short, as a socket's whole path must fit in 107 bytes

    @property
    def segments(self) -> str:
        return f"{self.local}/{SEGMENTS}"

    @property
    def owner(self) -> str:
        return f"{self.local}/{OWNER}"

    @property
    def revision(self) -> str:
        return f"{self.local}/revision"
