"""Marks of the weights, the data and the random numbers that a run had, so that two runs can be held together."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, Callable

import torch
import torch._dynamo
from deepspeed.accelerator import get_accelerator

from zeromatrix.protocol.measurements import Conditions

from .engine_settings import settings_of
from .views import SAMPLE_SIZE, checksum

MOST_INPUTS = 16


class ConditionWatch:
    def __init__(self, engine: Any, guarded: Callable[..., Any]) -> None:
        self._engine = engine
        self._weights = ""
        self._settings: dict[str, str] = {}
        # Each has an entry for the running step at its end.
        self._data: list[dict[str, torch.Tensor]] = [{}]
        self._random = [0]
        self._random_before: int | None = None
        note = guarded(self._forward_starts)

        def before_forward(engine: Any, args: Any, kwargs: Any) -> None:
            # Not while Dynamo traces the engine, or this would be a break; nor in an evaluation.
            if not torch._dynamo.is_compiling() and torch.is_grad_enabled():
                note({**dict(enumerate(args)), **kwargs})

        self._hook = engine.register_forward_pre_hook(before_forward, with_kwargs=True)

    def _forward_starts(self, arguments: dict[Any, Any]) -> None:
        seen = self._data[-1]
        for name, tensor in _named_tensors(arguments, ""):
            if name in seen or len(seen) < MOST_INPUTS:
                seen[name] = seen.get(name, 0) + _projection(tensor)
        if self._random_before is None:
            self._random_before = _next_random()

    def backward_starts(self) -> None:
        if not self._weights:  # now that the script has loaded its weights
            self._weights, self._settings = _weights_mark(self._engine.module), settings_of(self._engine)
        before, self._random_before = self._random_before, None
        if before is not None and before != _next_random():
            self._random[-1] = zlib.crc32(b"%d" % before, self._random[-1])

    def step_ends(self) -> None:
        self._data[-1] = {name: sums.tolist() for name, sums in self._data[-1].items()}
        self._data.append({})
        self._random.append(0)

    def found(self) -> Conditions:
        steps = self._data[:-1]
        names = dict.fromkeys(name for step in steps for name in step)
        data = {name: [number for step in steps for number in step.get(name, (0.0, 0.0))] for name in names}
        return Conditions(self._weights, data, self._random[:-1], self._settings)

    def stop(self) -> None:
        self._hook.remove()


def _named_tensors(value: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in a model's arguments. Single numbers are left out, as the framework adds those itself."""
    if isinstance(value, torch.Tensor):
        if value.dim() and value.numel() and value.layout == torch.strided and not value.is_nested:
            yield name, value
    elif isinstance(value, (Mapping, list, tuple)):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value[:MOST_INPUTS]):
            yield from _named_tensors(inner, f"{name}.{key}".lstrip("."))


def _spread_sample(tensor: torch.Tensor) -> torch.Tensor:
    """Evenly spaced values of a tensor. The stride is odd, so that they don't all come from one column."""
    flat = tensor.detach().reshape(-1)
    return flat[:: flat.numel() // SAMPLE_SIZE | 1].cpu()


def _projection(tensor: torch.Tensor) -> torch.Tensor:
    """Two numbers that stand for the data. A checksum would differ where a release rounds the last bit otherwise."""
    values = _spread_sample(tensor).real.double().nan_to_num(0, 0, 0)
    direction = torch.arange(len(values), dtype=torch.float64, device="cpu").square().sin()
    return torch.stack([values @ direction, values.norm()])


def _weights_mark(module: torch.nn.Module) -> str:
    """A digest of the weights that ignores their names and order, which a release may change."""
    marks = [checksum(_spread_sample(getattr(each, "ds_tensor", each)).float()) for each in module.parameters()]
    return hashlib.sha256(str(sorted(marks)).encode()).hexdigest()[:16]


def _next_random() -> int:
    """A draw from a copy of the CPU's generator, as its state has no fixed form, and the device's own state."""
    copy = torch.Generator()
    copy.set_state(torch.get_rng_state())
    mark = int(torch.randint(1 << 31, (), generator=copy, device="cpu"))
    accelerator = get_accelerator()
    return mark if accelerator._name == "cpu" else mark ^ checksum(accelerator.get_rng_state())
