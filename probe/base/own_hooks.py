"""Keeps the probe's hooks out of the copies, files and exports that a script makes of its model."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from .patching import when_imported, wrap

PROBE = __name__.partition(".")[0]
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")


def hide_from_copies() -> None:
    """A hook can't be pickled or scripted, and a deep copy of one would take the whole engine along."""
    wrap(Module, "__getstate__", lambda get_state, module: _without_ours(get_state(module)))
    # `torch.jit.script` reads its caller's variables, so the function that it calls for a module is wrapped instead.
    wrap(torch.jit._recursive, "create_script_module", _exporting)
    wrap(torch.jit, "trace", _exporting)
    for name in ("torch.onnx", "torch.export"):
        when_imported(name, lambda module: wrap(module, "export", _exporting))


def _exporting(export: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _unhooked(next(iter([*args, *kwargs.values()]), None)):
        return export(*args, **kwargs)


def _without_ours(state: dict[str, Any]) -> dict[str, Any]:
    tables = {name: state[name] for name in HOOK_TABLES if name in state}
    return state | {
        name: OrderedDict((key, hook) for key, hook in table.items() if not _is_ours(hook))
        for name, table in tables.items()
    }


def _is_ours(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(f"{PROBE}.")


@contextlib.contextmanager
def _unhooked(model: Any) -> Iterator[None]:
    modules = list(model.modules()) if isinstance(model, Module) else []
    tables = [{name: vars(module)[name] for name in HOOK_TABLES if name in vars(module)} for module in modules]
    for module, of_module in zip(modules, tables):
        vars(module).update(_without_ours(of_module))
    try:
        yield
    finally:
        for module, of_module in zip(modules, tables):
            vars(module).update(of_module)
