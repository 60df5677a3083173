"""Wraps functions of other packages, also of those that have not been imported yet."""

from __future__ import annotations

import functools
import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from typing import Any, Callable

# It is called with the original function, and then with the caller's arguments.
Wrapper = Callable[..., Any]


def wrap(owner: Any, name: str, wrapper: Wrapper) -> None:
    """Does nothing where this release of the package has no such function."""
    original = getattr(owner, name, None)
    if original is not None:
        setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))


def wrap_required(owner: Any, name: str, wrapper: Wrapper) -> None:
    """For a function without which a guard or a check would be blind. A release that lacks it ends the run."""
    getattr(owner, name)
    wrap(owner, name, wrapper)


def wrap_class_method(kind: Any, name: str, wrapper: Wrapper) -> None:
    """The wrapper gets the class that the method is called on as its first argument."""
    original = vars(kind)[name].__func__
    setattr(
        kind, name, classmethod(functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))
    )


def wrap_everywhere(module: Any, name: str, wrapper: Wrapper) -> None:
    """As `wrap`, and also in the modules that have imported the function by its name already."""
    original = getattr(module, name, None)
    if original is None:
        return
    wrap(module, name, wrapper)
    for other in list(sys.modules.values()):
        if getattr(other, "__dict__", {}).get(name) is original:
            setattr(other, name, getattr(module, name))


def after(owner: Any, name: str, call: Callable[[], None]) -> None:
    """Calls it whenever that function has returned."""

    def wrapper(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        call()
        return result

    wrap(owner, name, wrapper)


class Patches:
    """Wrappers that can be switched off. They stay in place, as the workload may have wrapped them in turn."""

    def __init__(self) -> None:
        self._wrappers: list[Wrapper | None] = []
        self._removals: list[Callable[[], None]] = []

    def _switchable(self, wrapper: Wrapper) -> Wrapper:
        wrappers, number = self._wrappers, len(self._wrappers)
        wrappers.append(wrapper)

        def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            active = wrappers[number]
            return active(original, *args, **kwargs) if active else original(*args, **kwargs)

        return call

    def wrap(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        wrap(owner, name, self._switchable(wrapper))

    def wrap_method(self, instance: Any, name: str, wrapper: Wrapper) -> None:
        """Wraps a method of one object only, so that the wrapper stays outermost if the workload patches the class."""

        def of_the_class(*args: Any, **kwargs: Any) -> Any:
            return getattr(type(instance), name)(instance, *args, **kwargs)

        setattr(
            instance,
            name,
            functools.update_wrapper(
                functools.partial(self._switchable(wrapper), of_the_class), getattr(instance, name)
            ),
        )

    def on_undo(self, remove: Callable[[], None]) -> None:
        """For a hook."""
        self._removals.append(remove)

    def undo(self) -> None:
        while self._removals:
            self._removals.pop()()
        self._wrappers[:] = [None] * len(self._wrappers)


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[Any], None]]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.waiting:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        if spec is not None and spec.loader is not None:
            wrap(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, execute: Callable[[Any], None], module: Any) -> None:
        execute(module)
        for patch in self.waiting.pop(module.__name__, []):
            patch(sys.modules.get(module.__name__, module))


_after_import = _AfterImport()


def when_imported(name: str, patch: Callable[[Any], None]) -> None:
    if name in sys.modules:
        patch(sys.modules[name])
        return
    _after_import.waiting.setdefault(name, []).append(patch)
    if _after_import not in sys.meta_path:
        sys.meta_path.insert(0, _after_import)
