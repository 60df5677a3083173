"""Keeps transformers' index of its models, for which each import reads some thousand source files, and twice."""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import sys
from pathlib import Path
from typing import Any

from zeromatrix.protocol.jobs import BUILD_CACHE

from ..base.patching import when_imported, wrap
from ..sandbox.guards import Guards


def keep(guards: Guards) -> None:
    def indexing(scan: Any, path: Any) -> Any:
        folder = Path(path).parent if Path(path).suffix == ".py" else Path(path)
        if folder.parts[-2:] != ("transformers", "models") or not _is_as_installed(folder, guards):
            return scan(path)
        file = Path(os.environ[BUILD_CACHE], f"index-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]}.pickle")
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            return pickle.loads(file.read_bytes())
        index = scan(path)
        with contextlib.suppress(OSError):  # it only saves time
            unfinished = file.with_suffix(f".{os.getpid()}")
            unfinished.write_bytes(pickle.dumps(index))
            unfinished.replace(file)
        return index

    if BUILD_CACHE in os.environ:
        when_imported(
            "transformers.utils.import_utils",
            lambda module: wrap(module, "create_import_structure_from_path", indexing),
        )


def _is_as_installed(folder: Path, guards: Guards) -> bool:
    """An environment's own files never change, but a command may patch them in its sandbox."""
    changed = Path(guards.sandbox.upper + os.path.realpath(folder)).rglob("*.py")
    return folder.is_relative_to(sys.prefix) and not any(changed)
