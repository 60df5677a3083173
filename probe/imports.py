"""Records the user's own files as Python loads them, whichever way it finds them."""

from __future__ import annotations

import hashlib
import os
import runpy
import sysconfig
from importlib.machinery import ExtensionFileLoader, SourceFileLoader
from pathlib import Path
from typing import Any

from .protocol import source_digest
from .reporter import Reporter

GENERATED = ("TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


def record_imports(reporter: Reporter) -> None:
    folders = [sysconfig.get_path("stdlib"), os.path.dirname(__file__), str(reporter.folder)]
    folders += filter(None, map(os.environ.get, GENERATED))
    not_theirs = tuple(os.path.join(folder, "") for folder in folders)

    def theirs(path: str) -> bool:
        installed = "/site-packages/" in path or "/dist-packages/" in path
        return not installed and not os.path.abspath(path).startswith(not_theirs)

    def note(path: str, digest: str) -> None:
        reporter.publish(imports={os.path.abspath(path): digest})

    get_code, create_module, run_path = SourceFileLoader.get_code, ExtensionFileLoader.create_module, runpy.run_path

    def from_source(loader: SourceFileLoader, name: str) -> Any:
        if not theirs(loader.path):
            return get_code(loader, name)
        # Bytecode would litter the user's folder, and can miss an edit made within the same second.
        source = loader.get_data(loader.path)
        note(loader.path, source_digest(source))
        return loader.source_to_code(source, loader.path)

    def from_library(loader: ExtensionFileLoader, spec: Any) -> Any:
        if theirs(loader.path):
            note(loader.path, hashlib.sha256(loader.get_data(loader.path)).hexdigest())
        return create_module(loader, spec)

    def from_path(path_name: Any, *args: Any, **kwargs: Any) -> Any:
        path = os.fsdecode(path_name)
        if path.endswith(".py") and theirs(path) and os.path.isfile(path):
            note(path, source_digest(Path(path).read_bytes()))
        return run_path(path_name, *args, **kwargs)

    SourceFileLoader.get_code = from_source  # type: ignore[method-assign, assignment]
    ExtensionFileLoader.create_module = from_library  # type: ignore[method-assign, assignment]
    runpy.run_path = from_path
