"""Sketches what enters and leaves each module in the first micro-batch, to say where two models first differ."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections import Counter
from typing import Any

import torch

from zeromatrix.protocol.trace import FOLD_WIDTH, ModuleCall

from ..audit.watcher import Watcher
from ..engines.protocol import Engine
from .inputs import MASK, named_tensors
from .sketches import dtype_name, fold_of, sketches

MOST_CALLS = 8
# What a module is told beside its activations.
NO_ACTIVATIONS = ("mask", "position", "pos_", "rotary", "freqs", "bias")


class CallWatch(Watcher):
    def __init__(self, root: str) -> None:
        self.calls: list[ModuleCall] = []
        self._root = root
        self._folds: list[torch.Tensor] = []
        self._hooks: list[Any] = []
        self._entered: list[tuple[list[int], torch.Tensor] | None] = []
        self._counts: Counter[str] = Counter()
        self._mask: torch.Tensor | None = None
        self._training = False

    def engine_started(self, engine: Engine) -> None:
        for name, module in engine.module.named_modules() if engine.optimizer is not None else ():
            if not isinstance(module, torch.jit.ScriptModule):
                self._hooks.append(module.register_forward_pre_hook(self._enters, with_kwargs=True))
                self._hooks.append(module.register_forward_hook(functools.partial(self._returns, name)))

    def forward_starts(self, arguments: dict[Any, Any]) -> None:
        mask = arguments.get(MASK)
        self._mask = mask != 0 if isinstance(mask, torch.Tensor) and mask.dim() == 2 else None

    def backward_starts(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _folded(self, value: Any) -> tuple[list[int], torch.Tensor] | None:
        """The first activation in it. Attention may leave anything at the padded positions."""
        for name, tensor in named_tensors(value):
            if tensor.is_floating_point() and not any(word in name for word in NO_ACTIVATIONS):
                values = tensor.detach().nan_to_num(0, 0, 0)
                if self._mask is not None and values.dim() == 3 and values.shape[:2] == self._mask.shape:
                    values = values * self._mask[:, :, None].to(values.device)
                return list(tensor.shape), fold_of(values).cpu()
        return None

    def _enters(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        if not self._entered:  # the outermost call says whether this is an evaluation
            self._training = torch.is_grad_enabled()
        self._entered.append(self._folded({**dict(enumerate(args)), **kwargs}) if self._training else None)

    def _returns(self, name: str, module: torch.nn.Module, args: Any, output: Any) -> None:
        entered = self._entered.pop() if self._entered else None
        if not self._training or self._counts[name] >= MOST_CALLS or (returned := self._folded(output)) is None:
            return
        shape, fold = entered or ([], torch.zeros(FOLD_WIDTH, dtype=torch.float32, device="cpu"))
        dtype = next(each.dtype for _, each in named_tensors(output) if each.is_floating_point())
        kind, source = type(module).__name__, self._source(module)
        self.calls.append(ModuleCall(name, self._counts[name], kind, source, shape, returned[0], dtype_name(dtype)))
        self._counts[name] += 1
        self._folds.append(torch.stack([fold, returned[1]]))

    def _source(self, module: torch.nn.Module) -> str:
        with contextlib.suppress(AttributeError, ValueError):
            code = inspect.unwrap(type(module).forward).__code__
            _, installed, inner = code.co_filename.rpartition("-packages/")
            return f"{inner if installed else os.path.relpath(code.co_filename, self._root)}:{code.co_firstlineno}"
        return ""

    def sketches(self) -> torch.Tensor:
        """For each call, of its input and of its output."""
        return sketches(torch.stack(self._folds))
