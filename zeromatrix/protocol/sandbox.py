"""Where a training job may write, and where its other writes go."""

from __future__ import annotations

from dataclasses import dataclass

SHARED_MEMORY = "/dev/shm"
# A link whose target starts like this leads where it would without it, but a run sees the target itself in its place.
STAND_IN = "/./././."
# In a job's local folder. It has an empty file for each segment that the job has made in SHARED_MEMORY.
SEGMENTS = "shm"
WRITES_ADVICE = "name the place under `writes` (or --writes) if a run may change it"


@dataclass(frozen=True)
class Sandbox:
    # It is guarded even where it lies in a library's cache.
    project: str
    # The real files and folders that the job may change, besides the libraries' caches.
    open: list[str]
    # Holds the job's changes to all else, and is shared by its nodes. A job that is given an earlier one's sees those.
    diverted: str
    # The job's folder on each node's own disk.
    local: str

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
    def temporary(self) -> str:
        return f"{self.local}/t"  # short, as a socket's whole path must fit in 107 bytes

    @property
    def segments(self) -> str:
        return f"{self.local}/{SEGMENTS}"
