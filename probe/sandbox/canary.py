"""Proves that the tracer diverts here, before any of the user's code runs. A kernel's version proves nothing."""

from __future__ import annotations

import os
from pathlib import Path

from .places import SandboxPlaces
from .untouched import UNTRACED

REAL, CHANGED = b"real", b"changed"
NAMES = ("moved", "removed", "written")


class Canary:
    """Make it before the tracer starts. Its files count as the user's."""

    def __init__(self, parent: str, places: SandboxPlaces) -> None:
        self._folder = Path(os.path.realpath(parent), f"canary-{os.urandom(4).hex()}")
        self._folder.mkdir()
        for name in NAMES:
            (self._folder / name).write_bytes(REAL)
        places.rules[str(self._folder)] = False

    def obstacle(self) -> str:
        """Call it in the traced thread. Gives what has gone wrong, or nothing."""
        folder = self._folder
        try:
            (folder / "written").write_bytes(CHANGED)
            (folder / "moved").rename(folder / "new")
            (folder / "removed").unlink()
            seen = {name: (folder / name).read_bytes() for name in os.listdir(folder)}
            real = [_real_content(folder / name) for name in NAMES]
        except OSError as error:
            return f"a test of the tracer failed: {error.strerror}"
        if real != [REAL] * len(NAMES):
            return "a test of the tracer changed a real file"
        if seen != {"written": CHANGED, "new": REAL}:
            return "a test of the tracer didn't see its own changes"
        return ""


def _real_content(file: Path) -> bytes:
    with open(os.open(file, os.O_RDONLY, dir_fd=UNTRACED), "rb") as opened:
        return opened.read()
