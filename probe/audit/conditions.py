"""Marks of the weights, the data and the random numbers that a run had, so that two runs can be held together."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from zeromatrix.protocol.measurements import Conditions

from .. import device
from ..engines.protocol import Engine
from ..engines.weights import NamedWeights
from ..tensors.views import SAMPLE_SIZE, checksum, to_host
from .watcher import AuditedStep, Watcher

MOST_INPUTS = 16


class ConditionWatch(Watcher):
    def __init__(self) -> None:
        self._weights = ""
        self._settings: dict[str, str] = {}
        self._data: list[dict[str, list[float]]] = []
        # Samples of the running step's inputs, by their name and a number.
        self._inputs: dict[tuple[str, int], torch.Tensor] = {}
        self._names: set[str] = set()
        # It has an entry for the running step at its end.
        self._random = [0]
        self._random_before: int | None = None

    def engine_started(self, engine: Engine) -> None:
        self._engine = engine

    def forward_starts(self, arguments: dict[Any, Any]) -> None:
        for name, tensor in _named_tensors(arguments, ""):
            if name in self._names or len(self._names) < MOST_INPUTS:
                self._names.add(name)
                self._inputs[name, len(self._inputs)] = _spread_sample(tensor)
        if self._random_before is None:
            self._random_before = _next_random()

    def backward_starts(self) -> None:
        if not self._weights:  # now that the script has loaded its weights
            self._weights, self._settings = _weights_mark(self._engine.weights), self._engine.settings()
        before, self._random_before = self._random_before, None
        if before is not None and before != _next_random():
            self._random[-1] = zlib.crc32(b"%d" % before, self._random[-1])

    def step_ends(self, step: AuditedStep) -> None:
        to_host(self._inputs)
        sums: dict[str, torch.Tensor] = {}
        for (name, _), values in self._inputs.items():
            sums[name] = sums.get(name, 0) + _projection(values)
        self._data.append({name: each.tolist() for name, each in sums.items()})
        self._inputs, self._names = {}, set()
        self._random.append(0)

    def found(self) -> Conditions:
        steps = self._data
        names = dict.fromkeys(name for step in steps for name in step)
        data = {name: [number for step in steps for number in step.get(name, (0.0, 0.0))] for name in names}
        return Conditions(self._weights, data, self._random[:-1], self._settings)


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
    return flat[:: flat.numel() // SAMPLE_SIZE | 1].real.to(torch.float32, copy=True)


def _projection(sample: torch.Tensor) -> torch.Tensor:
    """Two numbers that stand for the data, and hardly move if a release rounds its last bit otherwise."""
    values = sample.double().nan_to_num(0, 0, 0)
    direction = torch.arange(len(values), dtype=torch.float64, device="cpu").square().sin()
    return torch.stack([values @ direction, values.norm()])


def _weights_mark(weights: NamedWeights) -> str:
    """A digest of the weights that ignores their names and order, which a release may change."""
    samples = {name: _spread_sample(weights.local(name)) for name, _ in weights.module.named_parameters()}
    to_host(samples)
    marks = [checksum(sample) for sample in samples.values()]
    return hashlib.sha256(str(sorted(marks)).encode()).hexdigest()[:16]


def _next_random() -> int:
    """A draw from a copy of the CPU's generator, as its state has no fixed form, and the device's own state."""
    copy = torch.Generator()
    copy.set_state(torch.get_rng_state())
    mark = int(torch.randint(1 << 31, (), generator=copy, device="cpu"))
    return mark if device.is_cpu() else mark ^ checksum(device.generator_state())
