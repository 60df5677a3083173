"""Where each weight and its master copy lie, and which ranks share them.

A weight has a global shape. A rank computes with its *part*: all of it, or some of its rows or columns. The module may
store only a *shard* of that part between uses, and the optimizer steps *masters*, which hold *pieces* of parts. Shards
and pieces are stretches of the flattened part.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..tensors import ranks


class UnknownLayout(Exception):
    """Its message is the reason for which a check is skipped."""


@dataclass(frozen=True)
class ParameterGroup:
    optimizer: Any
    number: int

    @property
    def settings(self) -> dict[str, Any]:
        return {key: value for key, value in self.optimizer.param_groups[self.number].items() if key != "params"}


@dataclass(frozen=True)
class Split:
    """This rank's part is `weight.narrow(dimension, start, length)`."""

    dimension: int
    start: int
    length: int
    # The ranks whose parts make up the weight.
    among: ranks.Group


@dataclass(eq=False)
class Weight:
    name: str
    parameter: torch.nn.Parameter
    shape: tuple[int, ...]
    # The ranks that compute with the same part, and average its gradient: all of them, or an expert's few.
    replicas: ranks.Group
    split: Split | None = None
    # None if the optimizer doesn't own it.
    group: ParameterGroup | None = None
    # The optimizer was asked to train it.
    given: bool = False
    is_expert: bool = False
    # The name of a rule by which the engine turns its gradient into an update before the optimizer gets it.
    preconditioner: str = ""

    @property
    def optimized(self) -> bool:
        return self.group is not None

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def part_size(self) -> int:
        return self.size // self.shape[self.split.dimension] * self.split.length if self.split else self.size

    @property
    def is_sharded(self) -> bool:
        return False

    @property
    def stays_whole(self) -> bool:
        """Whether the module holds all of the part between steps."""
        return True

    def part(self) -> torch.Tensor | None:
        """The module's copy, if it has one at the moment."""
        return self.parameter

    def shard(self) -> tuple[int, torch.Tensor]:
        """What the module always holds of the part, and where that starts."""
        return 0, self.parameter

    def _runs(self) -> tuple[int, int, int]:
        """In the flat weight the part is runs of one length, a stride apart, from an offset on."""
        assert self.split is not None
        inner = math.prod(self.shape[self.split.dimension + 1 :])
        return self.split.length * inner, self.shape[self.split.dimension] * inner, self.split.start * inner

    def to_global(self, in_part: torch.Tensor) -> torch.Tensor:
        """Flat positions in the weight, from those in the part."""
        if self.split is None:
            return in_part
        length, stride, offset = self._runs()
        return in_part // length * stride + in_part % length + offset

    def to_part(self, positions: torch.Tensor) -> torch.Tensor:
        """Flat positions in the part, from those in the weight; -1 for one that lies outside."""
        if self.split is None:
            return positions
        length, stride, offset = self._runs()
        in_run = positions % stride - offset
        return (positions // stride * length + in_run).masked_fill((in_run < 0) | (in_run >= length), -1)

    def part_of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.narrow(self.split.dimension, self.split.start, self.split.length) if self.split else whole


@dataclass(eq=False)
class Piece:
    """The stretch of a weight's part whose master is on this rank."""

    weight: Weight
    start: int
    size: int
    start_in_master: int

    def of(self, like_master: torch.Tensor) -> torch.Tensor:
        return like_master.detach().reshape(-1).narrow(0, self.start_in_master, self.size)


@dataclass(eq=False)
class Master:
    """A tensor that the optimizer steps. Under ZeRO it holds pieces of many weights."""

    tensor: torch.Tensor
    group: ParameterGroup
    pieces: list[Piece] = field(default_factory=list)

    @property
    def state(self) -> dict[str, Any]:
        return self.group.optimizer.state.get(self.tensor, {})


class Layout:
    def __init__(self, weights: list[Weight], masters: list[Master], partitioned: bool) -> None:
        self.weights = weights
        self.optimized = [weight for weight in weights if weight.optimized]
        self.masters = [master for master in masters if any(piece.size for piece in master.pieces)]
        # Whether each replica has its own pieces of the masters, and not a copy of all.
        self.partitioned = partitioned
        self._by_parameter = {id(weight.parameter): weight for weight in weights}
        self._pieces: dict[Weight, list[tuple[Master, Piece]]] = {weight: [] for weight in weights}
        for master in self.masters:
            master.pieces = [piece for piece in master.pieces if piece.size]
            for piece in master.pieces:
                self._pieces[piece.weight].append((master, piece))

    def weight_of(self, parameter: torch.Tensor) -> Weight | None:
        return self._by_parameter.get(id(parameter))

    def read_master(self, weight: Weight) -> torch.Tensor:
        """The whole master of an optimized weight, on the host. Every rank must call it."""
        whole = torch.zeros(weight.shape, dtype=torch.float32, device="cpu")
        part = whole.new_zeros(weight.part_size) if weight.split else whole.view(-1)
        for master, piece in self._pieces[weight]:
            part[piece.start : piece.start + piece.size] = piece.of(master.tensor).cpu()
        if weight.split:
            weight.part_of(whole).copy_(part.view_as(weight.part_of(whole)))
        for group in (weight.replicas if self.partitioned else None, weight.split and weight.split.among):
            if ranks.count(group) > 1:
                whole = ranks.on_device(whole)
                ranks.reduce(whole, group)
        return whole.cpu()

    def write_master(self, weight: Weight, whole: torch.Tensor) -> None:
        part = weight.part_of(whole).reshape(-1)
        for master, piece in self._pieces[weight]:
            values, tensor = part[piece.start : piece.start + piece.size], master.tensor.data
            if piece.size == tensor.numel():  # it need not be contiguous
                tensor.copy_(values.view(tensor.shape))
            else:
                piece.of(tensor).copy_(values)


class RowGroups:
    """Reduces a table with a row for each weight, each row over its own group of ranks."""

    def __init__(self, groups: Sequence[ranks.Group]) -> None:
        rows: dict[int, tuple[ranks.Group, list[int]]] = {}
        for number, group in enumerate(groups):
            rows.setdefault(id(group), (group, []))[1].append(number)
        self._groups = [
            (group, None if len(rows) == 1 else ranks.on_device(torch.tensor(numbers, device="cpu")).long())
            for group, numbers in rows.values()
            if ranks.count(group) > 1
        ]

    def __bool__(self) -> bool:
        return bool(self._groups)

    def reduce(self, table: torch.Tensor, operation: object = ranks.SUM) -> None:
        """In place, on the device."""
        for group, numbers in self._groups:
            rows = table.contiguous() if numbers is None else table.index_select(0, numbers)
            ranks.reduce(rows, group, operation)
            if numbers is not None:
                table.index_copy_(0, numbers, rows)
            elif rows is not table:
                table.copy_(rows)
