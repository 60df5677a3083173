"""The one checkpoint that the checks share."""

from __future__ import annotations

import functools
import shutil
from pathlib import Path

from ..base.stops import blaming_the_stack
from ..engines.protocol import Engine
from ..tensors import ranks
from . import room


class Checkpoint:
    """Saved when it is first asked for. One that is `kept` is for the next stack too."""

    def __init__(self, engine: Engine, folder: Path, kept: bool) -> None:
        self._engine, self.folder, self._kept = engine, folder, kept
        self.saved = False

    @functools.cached_property
    def sizes(self) -> room.Sizes:
        """Kept, as the engine's tensors are gone once it has ended."""
        return room.sizes(self._engine.layout())

    def save(self) -> str:
        if not self.saved:
            with blaming_the_stack():
                self._engine.checkpoints.save(str(self.folder))
            ranks.barrier()
            self.saved = True
        return str(self.folder)

    def remove(self) -> None:
        if not self._kept:
            shutil.rmtree(self.folder, ignore_errors=True)
