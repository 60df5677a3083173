"""What a job's sandbox has to tell the orchestrator. Any process of the job, on any node, may add to it."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from zeromatrix.protocol.sandbox import Topic

# A script may post to another address at every step.
MOST_ENTRIES = 200


class Journal:
    """Each entry is a file of its own, as appending to one file is not safe across nodes."""

    def __init__(self, job_folder: Path) -> None:
        self._job_folder = job_folder
        self._written: set[bytes] = set()

    def discarded(self, what: str) -> None:
        self._add(Topic.DISCARDED, what)

    def read_secrets_from(self, file: str) -> None:
        self._add(Topic.SECRET_FILES, file)

    def remark(self, text: str) -> None:
        self._add(Topic.REMARKS, text)

    def _add(self, topic: Topic, text: str) -> None:
        entry = os.fsencode(text)
        if entry in self._written or (topic is Topic.DISCARDED and len(self._written) >= MOST_ENTRIES):
            return
        self._written.add(entry)
        folder = self._job_folder / topic.value
        folder.mkdir(exist_ok=True)
        (folder / hashlib.sha256(entry).hexdigest()[:16]).write_bytes(entry)
