"""Sketches what enters and leaves each module, to say where two models first differ.

Dynamo can trace the hooks, so that a compiled model stays compiled.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from zeromatrix.protocol.measurements import PooledCall
from zeromatrix.protocol.trace import FOLD_WIDTH, ModuleCall

from ..audit.watcher import AuditedStep, Watcher
from ..engines.mesh import Mesh
from ..engines.protocol import Engine
from ..tensors import ranks
from .inputs import MASK, named_tensors, without_padding
from .sketches import dtype_name, fold_of, sketches

MOST_CALLS = 8
# What a module is told beside its activations.
NO_ACTIVATIONS = ("mask", "position", "pos_", "rotary", "freqs", "bias")


class Activation(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    fold: torch.Tensor


class CallWatch(Watcher):
    """Follows the first micro-batch."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._modules: dict[str, torch.nn.Module] = {}
        self._hooks: list[Any] = []
        self._entered: list[Activation | None] = []
        # Each call of the running micro-batch: the module's name, its input and its output.
        self._returned: list[tuple[str, Activation | None, Activation]] = []
        self._mask: torch.Tensor | None = None
        self._training = False
        self._found: dict[tuple[str, int], tuple[ModuleCall, torch.Tensor]] = {}

    @property
    def calls(self) -> list[ModuleCall]:
        return [call for call, _ in self._found.values()]

    def sketches(self) -> torch.Tensor:
        """For each call, of its input and of its output."""
        return sketches(torch.stack([folds for _, folds in self._found.values()]))

    def _follows(self, mesh: Mesh) -> bool:
        return mesh.leads_its_stage

    def engine_started(self, engine: Engine) -> None:
        if engine.optimizer is None or not self._follows(engine.mesh):
            return
        for name, module in engine.module.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                self._modules[name] = module
                self._hooks.append(module.register_forward_pre_hook(self._enters, with_kwargs=True))
                self._hooks.append(module.register_forward_hook(functools.partial(self._returns, name)))

    def forward_starts(self, arguments: dict[Any, Any]) -> None:
        mask = next((tensor for name, tensor in named_tensors(arguments) if name.split(".")[-1] == MASK), None)
        self._mask = mask != 0 if isinstance(mask, torch.Tensor) and mask.dim() == 2 else None

    def backward_starts(self) -> None:
        if self._hooks:
            self._found = dict(self._of_micro_batch())
            self._stop()

    def _stop(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _activation(self, value: Any) -> Activation | None:
        """The first in it."""
        for name, tensor in named_tensors(value):
            if tensor.is_floating_point() and not any([word in name for word in NO_ACTIVATIONS]):  # noqa: C419
                seen = self._seen(without_padding(tensor.detach().nan_to_num(0, 0, 0), self._mask))
                return None if seen is None else Activation(tuple(seen.shape), tensor.dtype, fold_of(seen))
        return None

    def _given(self, arguments: dict[Any, Any]) -> Activation | None:
        """A module without activations gets tokens. Those count too, or other padding would be blamed on it."""
        tokens = [
            tensor for _, tensor in named_tensors(arguments)[:1] if tensor.dtype == torch.long and tensor.dim() == 2
        ]
        return self._activation(arguments) or self._activation([(one[:, :, None] % 251 + 1).float() for one in tokens])

    def _seen(self, values: torch.Tensor) -> torch.Tensor | None:
        return values

    def _enters(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        if not self._entered:  # the outermost call says whether this is an evaluation
            self._training = torch.is_grad_enabled()
        self._entered.append(self._given({**dict(enumerate(args)), **kwargs}) if self._training else None)

    def _returns(self, name: str, module: torch.nn.Module, args: Any, output: Any) -> None:
        entered = self._entered.pop() if self._entered else None
        if self._training and (returned := self._activation(output)) is not None:
            self._returned.append((name, entered, returned))

    def _of_micro_batch(self) -> Iterator[tuple[tuple[str, int], tuple[ModuleCall, torch.Tensor]]]:
        counts: Counter[str] = Counter()
        returned, self._returned = self._returned, []
        nothing = Activation((), torch.float32, torch.zeros(FOLD_WIDTH, dtype=torch.float32, device="cpu"))
        for name, entered, output in returned:
            module, number, given = self._modules[name], counts[name], entered or nothing
            counts[name] += 1
            if number < MOST_CALLS:
                shapes = [list(map(int, each.shape)) for each in (given, output)]
                kind, source = type(module).__name__, self._source(module)
                call = ModuleCall(name, number, kind, source, shapes[0], shapes[1], dtype_name(output.dtype))
                yield (name, number), (call, torch.stack([given.fold.cpu(), output.fold.cpu()]))

    def _source(self, module: torch.nn.Module) -> str:
        with contextlib.suppress(AttributeError, ValueError):
            code = inspect.unwrap(type(module).forward).__code__
            _, installed, inner = code.co_filename.rpartition("-packages/")
            return f"{inner if installed else os.path.relpath(code.co_filename, self._root)}:{code.co_firstlineno}"
        return ""


class PooledCallWatch(CallWatch):
    """Follows the whole first step, in sums over the samples, which no split of the batch changes."""

    _samples = 0

    def _follows(self, mesh: Mesh) -> bool:
        return not ranks.rank_in(mesh.tensor)

    def pooled(self) -> list[PooledCall]:
        return list(map(PooledCall, self.calls, self.sketches().tolist())) if self._found else []

    def forward_starts(self, arguments: dict[Any, Any]) -> None:
        if not self._entered:  # a pipeline starts several micro-batches before its first backward pass
            self._pool()
        super().forward_starts(arguments)
        self._samples = next((len(tensor) for _, tensor in named_tensors(arguments)), 0)

    def _seen(self, values: torch.Tensor) -> torch.Tensor | None:
        is_padded_otherwise = self._mask is not None and values.dim() > 2 and values.shape[:2] != self._mask.shape
        if values.dim() < 2 or len(values) != self._samples or is_padded_otherwise:
            return None
        # A plain sum would be the same for every batch that has been normalised.
        values = values.float()
        return (values * values.abs()).sum((0, 1) if values.dim() == 3 else 0)

    def backward_starts(self) -> None:
        self._pool()

    def _pool(self) -> None:
        for key, (call, folds) in self._of_micro_batch():
            earlier, sums = self._found.get(key, (call, 0))
            if earlier != call:  # its shape follows the padding, so its sums mean nothing
                call.output_shape = []
            self._found[key] = call, folds + sums

    def backward_ends(self) -> None:
        self._returned, self._entered = [], []  # checkpointed layers have run again

    def step_ends(self, step: AuditedStep) -> None:
        self._stop()
