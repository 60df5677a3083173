"""Makes one of the script's calls of its model again, without changing a weight, a gradient or a generator."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Callable

import torch
import torch._dynamo
from torch.nn import Module

from .. import device
from ..base.patching import Patches
from ..changes import no_checkpointing
from ..engines.protocol import Engine
from ..trace import randomness


def mapped(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """The same arguments, with each tensor changed."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value).__name__ in ("dict", "OrderedDict", "BatchEncoding", "BatchFeature"):
        return type(value)({key: mapped(inner, change) for key, inner in value.items()})
    if type(value) in (list, tuple):
        return type(value)(mapped(inner, change) for inner in value)
    return value


def float_outputs(output: Any) -> list[torch.Tensor]:
    """Unlike `named_tensors`, with the single numbers: a loss is one."""
    if isinstance(output, torch.Tensor):
        return [output] if output.is_floating_point() else []
    if not isinstance(output, (Mapping, list, tuple)):
        return []
    parts = output.values() if isinstance(output, Mapping) else output
    return [tensor for part in parts for tensor in float_outputs(part)]


@dataclass
class Call:
    """The script's call of its model, or of a part of it."""

    module: Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: torch.dtype | None
    # The places among its `float_outputs` of those that the loss was computed from; None if they were not seen.
    used_outputs: set[int] | None = None

    @classmethod
    def of(cls, module: Module, arguments: dict[Any, Any]) -> Call:
        """`arguments` are by position or keyword."""
        copies = mapped(arguments, lambda tensor: tensor.detach().clone())
        args = tuple(value for key, value in copies.items() if isinstance(key, int))
        kwargs = {key: value for key, value in copies.items() if isinstance(key, str)}
        return cls(module, args, kwargs, _autocast_dtype())

    @property
    def arguments(self) -> dict[Any, Any]:
        return {**dict(enumerate(self.args)), **self.kwargs}

    def again(self) -> Any:
        args, kwargs = mapped((self.args, self.kwargs), torch.clone)
        casting = torch.autocast(device.kind(), self.autocast) if self.autocast else contextlib.nullcontext()
        with randomness.kept(), casting:
            return self.module(*args, **kwargs)


def _autocast_dtype() -> torch.dtype | None:
    if hasattr(torch, "get_autocast_dtype"):
        return torch.get_autocast_dtype(device.kind()) if torch.is_autocast_enabled(device.kind()) else None
    if device.is_cpu():  # before torch 2.4
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


@contextlib.contextmanager
def in_modes(modes: Mapping[Module, bool]) -> Iterator[None]:
    """Sets each module's own training flag for a while."""
    before = {module: module.training for module in modes}
    for module, is_training in modes.items():
        module.training = is_training
    try:
        yield
    finally:
        for module, is_training in before.items():
            module.training = is_training


@contextlib.contextmanager
def hooked(
    hooks: Mapping[Module, Callable[[Module, Any, Any], Any]], before: Callable[[Module, Any], None] | None = None
) -> Iterator[None]:
    """Gives each module its forward hook for a while, and the pre-hook `before`."""
    modules = list(filter(takes_hooks, hooks))
    handles = [module.register_forward_hook(hooks[module]) for module in modules]
    handles += [module.register_forward_pre_hook(before) for module in modules if before]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def takes_hooks(module: Module) -> bool:
    return not isinstance(module, torch.jit.ScriptModule)


@contextlib.contextmanager
def replaying(engine: Engine, modes: Mapping[Module, bool]) -> Iterator[None]:
    """Stands around calls that are made again once the training is over, in the `modes` in which it ran.

    They are not compiled, so that hooks see each module. Batch norm, which joins the rows by design, doesn't.
    """
    norms = [module for module in modes if isinstance(module, torch.nn.modules.batchnorm._BatchNorm)]
    modes = {**modes, **dict.fromkeys(norms, False)}
    torch._dynamo.reset()
    try:
        with in_modes(modes), torch._dynamo.config.patch(disable=True), torch.enable_grad():
            yield
    finally:
        engine.weights.release()


@contextlib.contextmanager
def without_checkpointing() -> Iterator[None]:
    """`autograd.grad` can't pass a reentrant checkpoint."""
    patches = Patches()
    no_checkpointing.call_directly(patches)
    try:
        yield
    finally:
        patches.undo()
