"""Lets a package be imported, and found among the installed ones, with a substitute's contents."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.metadata
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, name: str, package: str, release: str) -> None:
        self._files = {"METADATA": f"Name: {name}\nVersion: {release}\n", "top_level.txt": package}

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(path)


class _Substitute(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """`contents` names a module whose `MODULES` has the names that each module of the package offers."""

    def __init__(self, name: str, package: str, release: str, contents: str) -> None:
        self._name, self._package, self._release, self._contents = name, package, release, contents

    def _modules(self) -> dict[str, dict[str, Any]]:
        modules: dict[str, dict[str, Any]] = importlib.import_module(self._contents).MODULES
        return modules

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_inside = name.startswith(f"{self._package}.")
        if name == self._package or (
            is_inside and any(f"{module}.".startswith(f"{name}.") for module in self._modules())
        ):
            return ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self._modules().get(module.__name__, {}), __version__=self._release)
        # A script may reach a part through its package, as in xformers.ops.fmha.attn_bias.
        for part in [name for name in self._modules() if name.startswith(f"{module.__name__}.")]:
            importlib.import_module(part)

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        wanted = getattr(context, "name", None)
        if wanted is None or wanted.lower().replace("_", "-") == self._name:
            yield _Distribution(self._name, self._package, self._release)


def provide(name: str, package: str, release: str, contents: str) -> None:
    for loaded in [loaded for loaded in sys.modules if loaded.partition(".")[0] == package]:
        del sys.modules[loaded]
    sys.meta_path.insert(0, _Substitute(name, package, release, contents))
