"""Spares the tracer Python's `open` and `os.stat` of files that the run has not changed, which are most calls."""

from __future__ import annotations

import builtins
import functools
import io
import os
import posix
import stat
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any, Callable

from zeromatrix.protocol.sandbox import Sandbox

from ..base.patching import when_imported
from .asking import TracerRequest, ask
from .untouched import MAY_HOLD_SECRETS, UNTRACED, Untouched

READING_MODES = ("r", "rb", "rt")
# From `buffering` to `closefd`. One more would be the caller's own opener.
ARGUMENTS_BEFORE_OPENER = 5


class _BuiltIn:
    """Like the built-in function that it replaces, it is pickled by its name and is no method in a class."""

    def __init__(self, module: ModuleType, name: str, untouched: Untouched) -> None:
        original = getattr(module, name)
        self.__wrapped__, self.__name__, self.__qualname__ = original, original.__name__, original.__qualname__
        self.__module__, self.__doc__ = module.__name__, original.__doc__
        self._original: Callable[..., Any] = original
        self._untouched = untouched

    def __reduce__(self) -> str:
        return self._original.__name__

    def _untouched_path(self, path: Any) -> str:
        """The absolute path, or nothing if the tracer must be asked."""
        text = os.fspath(path) if isinstance(path, os.PathLike) else path
        if not (isinstance(text, str) and text):
            return ""
        text = self._untouched.absolute(text)
        return text if self._untouched.has(text) else ""


class _Open(_BuiltIn):
    def __call__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if mode in READING_MODES and len(args) <= ARGUMENTS_BEFORE_OPENER and not kwargs.get("opener"):
            kwargs["opener"] = self._opener
        return self._original(file, mode, *args, **kwargs)

    def _opener(self, path: Any, flags: int) -> int:
        try:
            text = self._untouched_path(path)
            if text and not MAY_HOLD_SECRETS.search(text, text.rindex("/")):
                return posix.open(text, flags | os.O_NOFOLLOW, dir_fd=UNTRACED)
        except OSError:  # it is a link, or else the next attempt gives the error with the caller's own path
            pass
        return posix.open(path, flags)


class _Stat(_BuiltIn):
    def __call__(self, path: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is None and (text := self._untouched_path(path)):
            try:
                status = posix.lstat(text, dir_fd=UNTRACED)
            except OSError as error:
                error.filename = os.fspath(path)
                raise
            if not stat.S_ISLNK(status.st_mode):
                return status
        return self._original(path, **kwargs)


def read_untraced(sandbox: Sandbox) -> None:
    # Dynamo would trace these functions, and count their graph breaks with the script's.
    when_imported("torch._dynamo.trace_rules", lambda rules: rules.add(__package__))
    untouched = Untouched(sandbox, functools.partial(ask, TracerRequest.SURVEY))
    opening = _Open(io, "open", untouched)
    for module in (builtins, io):
        setattr(module, "open", opening)  # noqa: B010  (mypy lets no function be assigned)
    for name in ("stat", "lstat"):
        original = getattr(os, name)
        replacement = _Stat(os, name, untouched)
        setattr(os, name, replacement)
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if original in able:
                able.add(replacement)
    _import_untraced()


def _import_untraced() -> None:
    """Python's importer has its own two functions, and calls them some thousand times before a script trains."""

    def get_data(loader: SourceFileLoader, path: str) -> bytes:
        with open(path, "rb") as file:
            return file.read()

    vars(sys.modules["importlib._bootstrap_external"])["_path_stat"] = os.stat
    SourceFileLoader.get_data = get_data  # type: ignore[method-assign, assignment]
