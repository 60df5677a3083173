"""A rank's view of the whole model's tensors, for handing them from one run to another."""

from __future__ import annotations

import math
from typing import Protocol

import torch

from ..engines.protocol import Engine
from ..engines.weights import NamedWeights, saved_buffers
from ..tensors import ranks
from ..tensors.views import checksum, is_packed


class Holding(Protocol):
    # Every tensor that this rank has, and those that it must go through, in that order.
    present: list[str]
    names: list[str]

    def owner(self, name: str) -> int:
        """The rank that the tensor is filed under: this one for an expert, and else 0."""

    def saves(self, name: str) -> bool: ...

    def shape(self, name: str) -> tuple[int, ...]: ...

    def size(self, name: str) -> int:
        """In bytes."""

    def read(self, name: str) -> torch.Tensor | None:
        """All of it, on the host; None if it has no one value."""

    def write(self, name: str, value: torch.Tensor) -> None: ...


def _names(module: torch.nn.Module) -> list[str]:
    tensors = dict(module.named_parameters()) | saved_buffers(module)
    return [name for name, tensor in tensors.items() if not is_packed(tensor)]


class BeforeTheEngine:
    """The engine is still to give every rank the tensors of rank 0."""

    def __init__(self, weights: NamedWeights, rank: int) -> None:
        self._weights, self._rank = weights, rank
        self.present = _names(weights.module)
        # Every rank must help to gather a sharded one.
        self.names = [
            name
            for name in self.present
            if not weights.local(name).is_meta and (weights.is_sharded(name) or self.saves(name))
        ]

    def owner(self, name: str) -> int:
        return self._rank if self._weights.differs_by_rank(name) and not self._weights.is_sharded(name) else 0

    def saves(self, name: str) -> bool:
        return self.owner(name) == self._rank

    def shape(self, name: str) -> tuple[int, ...]:
        return self._weights.shape(name)

    def size(self, name: str) -> int:
        return math.prod(self.shape(name)) * self._weights.local(name).element_size()

    def read(self, name: str) -> torch.Tensor | None:
        return self._weights.read(name)

    def write(self, name: str, value: torch.Tensor) -> None:
        self._weights.write(name, value)


class InTheEngine:
    """Each rank has its parts, and nothing will be broadcast any more. Raises UnknownLayout."""

    def __init__(self, engine: Engine, rank: int) -> None:
        self._engine, self._rank, layout = engine, rank, engine.layout()
        self.present = _names(engine.module)
        self._weights = {name: layout.weight_of(engine.weights.tensor(name)) for name in self.present}
        # In one order on all stages of a pipeline, which meet at their tied weights.
        self.names = sorted(
            name for name, each in self._weights.items() if not (each and each.is_second_copy and not each.tied)
        )

    def owner(self, name: str) -> int:
        return self._rank if (weight := self._weights[name]) and weight.is_expert else 0

    def saves(self, name: str) -> bool:
        weight = self._weights[name]
        if weight and (weight.is_expert or weight.is_second_copy):
            return weight.is_expert
        return self._engine.mesh.leads_its_stage

    def shape(self, name: str) -> tuple[int, ...]:
        return weight.shape if (weight := self._weights[name]) else self._engine.weights.shape(name)

    def size(self, name: str) -> int:
        return math.prod(self.shape(name)) * self._engine.weights.tensor(name).element_size()

    def read(self, name: str) -> torch.Tensor | None:
        """Copies that differ are a fault for the checks to find, and one value in all would hide it."""
        weight, mesh, part = self._weights[name], self._engine.mesh, self._engine.weights.read(name)
        agree = ranks.agree(checksum(part), *(weight.holders if weight else (mesh.replicas, mesh.tensor)))
        if weight is None or weight.split is None:
            return part if agree else None
        return weight.whole_of(part) if all(ranks.gathered(agree, weight.split.among)) else None

    def write(self, name: str, value: torch.Tensor) -> None:
        """The master is what the engine would have made of the module's copy."""
        self._engine.write_weight(name, value.to(self._engine.weights.tensor(name).dtype))
