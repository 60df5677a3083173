"""Records the user's own files as Python loads them, whichever way it finds them."""

from __future__ import annotations

import compileall
import functools
import hashlib
import os
import runpy
import sys
import sysconfig
from importlib.machinery import ExtensionFileLoader, SourceFileLoader
from pathlib import Path
from typing import Any, Callable

import zeromatrix
from zeromatrix.protocol.state import source_digest

from .own_files import PROBE_FOLDER
from .reporter import Reporter

OUR_FOLDERS = [PROBE_FOLDER, *zeromatrix.__path__]
GENERATED = ("TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
# Not inside the import hook: sysconfig imports its own data, and would be asked while it is half set up.
STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# Each tells whether the run has written a file itself. Such a file is no input, and is gone afterwards.
made_by_the_run: list[Callable[[str], bool]] = []


def is_the_users(path: str) -> bool:
    """Whether a file is no part of Python, of an installed package, of the probe or of a compiler's cache."""
    if "/site-packages/" in path or "/dist-packages/" in path:
        return False
    folders = [STANDARD_LIBRARY, *OUR_FOLDERS, *filter(None, map(os.environ.get, GENERATED))]
    return not os.path.abspath(path).startswith(tuple(os.path.join(folder, "") for folder in folders))


@functools.cache
def cache_own_bytecode() -> None:
    """Inside the sandbox it would be diverted, and every row would compile the probe again."""
    if not sys.dont_write_bytecode and os.access(PROBE_FOLDER, os.W_OK):
        compileall.compile_dir(PROBE_FOLDER, quiet=2)


def record_imports(reporter: Reporter) -> None:
    def theirs(path: str) -> bool:
        return is_the_users(path) and not Path(os.path.abspath(path)).is_relative_to(reporter.folder)

    def note(path: str, digest: str) -> None:
        if not any(was_made(path) for was_made in made_by_the_run):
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
