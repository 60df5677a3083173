"""Where each weight and its master copy lie, and which ranks share them.

A weight has a global shape. A rank computes with its *part*: all of it, or some of its rows or columns. The module may
store only a *shard* of that part between uses, and the optimizer steps *masters*, which hold *pieces* of parts. Shards
and pieces are stretches of the flattened part.
"""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from zeromatrix.protocol.trace import FOLD_WIDTH

from ..tensors import ranks, views
from .mesh import Mesh


class UnknownLayout(Exception):
    """Its message is the reason for which a check is skipped."""


@dataclass(frozen=True)
class ParameterGroup:
    optimizer: Any
    number: int

    @property
    def settings(self) -> dict[str, Any]:
        return {key: value for key, value in self.optimizer.param_groups[self.number].items() if key != "params"}


@dataclass(frozen=True, eq=False)
class WeightSplit:
    """This rank's part is `weight.index_select(dimension, indices)`."""

    dimension: int
    # On the host.
    indices: torch.Tensor
    # The ranks whose parts make up the weight.
    among: ranks.Group
    # Nothing says how the parts fit together, so they were laid end to end. No unsplit run can be compared with that.
    is_guess: bool = False

    @functools.cached_property
    def offset(self) -> int | None:
        """The first index, if the part is one stretch of the flattened weight."""
        is_stretch = self.dimension == 0 and bool((self.indices.diff() == 1).all())
        return int(self.indices[:1].sum()) if is_stretch else None


@dataclass(eq=False)
class Weight:
    name: str
    parameter: torch.nn.Parameter
    shape: tuple[int, ...]
    # The ranks that compute with the same part, and average its gradient: all of them, or an expert's few.
    replicas: ranks.Group
    split: WeightSplit | None = None
    # The ranks of tensor parallelism that each hold all of it, and compute the same gradient.
    mirrors: ranks.Group = None
    # The ranks that each hold it and add up their gradients, as a pipeline's stages do for a tied layer.
    tied: ranks.Group = None
    # The replicas of which each has its own pieces of the master; None if each has all of it.
    partitioned_over: ranks.Group = None
    # None if the optimizer doesn't own it.
    group: ParameterGroup | None = None
    # The optimizer was asked to train it.
    given: bool = False
    is_expert: bool = False
    # An earlier stage of the pipeline has a weight of the same name.
    is_second_copy: bool = False
    # The name of a rule by which the engine turns its gradient into an update before the optimizer gets it.
    preconditioner: str = ""

    @property
    def optimized(self) -> bool:
        return self.group is not None

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def part_shape(self) -> tuple[int, ...]:
        if self.split is None:
            return self.shape
        return (*self.shape[: self.split.dimension], len(self.split.indices), *self.shape[self.split.dimension + 1 :])

    @functools.cached_property
    def part_size(self) -> int:
        return math.prod(self.part_shape)

    @property
    def holders(self) -> tuple[ranks.Group, ranks.Group, ranks.Group]:
        """Together these groups span the ranks that must have the same values of the part."""
        return self.replicas, self.mirrors, self.tied

    @property
    def is_sharded(self) -> bool:
        return False

    @property
    def stays_whole(self) -> bool:
        """Whether the module holds all of the part between steps."""
        return True

    def leaves(self) -> list[torch.Tensor]:
        """The tensors for which autograd makes the part's gradient, as far as there are any yet."""
        return [self.parameter]

    def part(self) -> torch.Tensor | None:
        """The module's copy, if it has one at the moment."""
        return views.stored(self.parameter)

    def shard(self) -> tuple[int, torch.Tensor]:
        """What the module always holds of the part, and where that starts."""
        return 0, views.stored(self.parameter)

    @functools.cached_property
    def _inner(self) -> int:
        """How many flat positions one index of the split dimension covers."""
        return math.prod(self.shape[self.split.dimension + 1 :]) if self.split else 1

    def to_part(self, positions: torch.Tensor) -> torch.Tensor:
        """Flat positions in the part, from those in the weight; -1 for one that lies outside."""
        if self.split is None:
            return positions
        indices, inner, length = self.split.indices, self._inner, self.shape[self.split.dimension]
        places = indices.new_full((length,), -1).index_copy_(0, indices, torch.arange(len(indices), device="cpu"))
        own = places[positions // inner % length]
        found = (positions // (inner * length) * len(indices) + own) * inner + positions % inner
        return found.masked_fill(own < 0, -1)

    def add_fold(self, sums: torch.Tensor, flat: torch.Tensor, start: int) -> None:
        """Folds a stretch of the part by the coordinates of the whole weight."""
        split, inner = self.split, self._inner
        if split is None or split.offset is not None:
            views.add_fold(sums, flat, start + ((split.offset or 0) * inner if split else 0))
            return
        indices, length = split.indices.to(flat.device, non_blocking=True), self.shape[split.dimension]
        for at in range(0, flat.numel(), views.CHUNK):
            chunk = flat[at : at + views.CHUNK]
            own = torch.arange(start + at, start + at + len(chunk), device=flat.device)
            rows = own // (inner * len(indices)) * length + indices[own // inner % len(indices)]
            sums.index_add_(0, (rows * inner + own % inner) % FOLD_WIDTH, chunk.float())

    def part_of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.index_select(self.split.dimension, self.split.indices.to(whole.device)) if self.split else whole

    def whole_of(self, part: torch.Tensor) -> torch.Tensor:
        """From and to the host. Every rank that has a part must call it."""
        if self.split is None:
            return part
        whole = part.new_zeros(self.shape).index_copy_(self.split.dimension, self.split.indices, part)
        return _summed(whole, self.split.among).to(part.dtype)


def _summed(values: torch.Tensor, group: ranks.Group) -> torch.Tensor:
    if ranks.count(group) > 1:
        values = ranks.on_device(values)
        ranks.reduce(values, group)
    return values.cpu()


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
    def values(self) -> torch.Tensor:
        """A subclass finds them elsewhere than in `tensor`, and likewise the state and the gradient."""
        return views.stored(self.tensor)

    @property
    def state(self) -> dict[str, Any]:
        return {key: views.stored(value) for key, value in self.group.optimizer.state.get(self.tensor, {}).items()}

    @property
    def gradient(self) -> torch.Tensor | None:
        return views.stored(self.tensor.grad)


class Layout:
    def __init__(self, weights: list[Weight], masters: list[Master], mesh: Mesh) -> None:
        """Under a pipeline, `weights` are only those of this rank's stage."""
        self.weights, self.mesh = weights, mesh
        self.optimized = [weight for weight in weights if weight.optimized]
        self.masters = [master for master in masters if any(piece.size for piece in master.pieces)]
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
        part = torch.zeros(weight.part_size, dtype=torch.float32, device="cpu")
        for master, piece in self._pieces[weight]:
            part[piece.start : piece.start + piece.size] = piece.of(master.values).cpu()
        return weight.whole_of(_summed(part, weight.partitioned_over).view(weight.part_shape))

    def write_master(self, weight: Weight, whole: torch.Tensor) -> None:
        part = weight.part_of(whole).reshape(-1)
        for master, piece in self._pieces[weight]:
            values, tensor = part[piece.start : piece.start + piece.size], master.values.data
            if piece.size == tensor.numel():  # it need not be contiguous
                tensor.copy_(values.view(tensor.shape))
            else:
                piece.of(tensor).copy_(values)


class HasLayout(abc.ABC):
    """Looks for it once, as that may take collectives, and as an engine that has ended no longer shows it."""

    _found: Layout | str | None = None

    @abc.abstractmethod
    def _find_layout(self) -> Layout: ...

    def layout(self) -> Layout:
        if self._found is None:
            try:
                self._found = self._find_layout()
            except UnknownLayout as reason:
                self._found = str(reason)
        if isinstance(self._found, str):
            raise UnknownLayout(self._found)
        return self._found


class RowGroups:
    """Reduces a table with a row for each weight, each row over its own group of ranks."""

    def __init__(self, groups: Sequence[ranks.Group], names: Sequence[str] | None = None) -> None:
        """`names` put the rows in one order, where the ranks of a group have different tables."""
        every = list(range(len(groups)))
        rows: dict[int, tuple[ranks.Group, list[int]]] = {}
        for number in sorted(every, key=names.__getitem__) if names else every:
            rows.setdefault(id(groups[number]), (groups[number], []))[1].append(number)
        self._groups = [
            (group, None if numbers == every else ranks.on_device(torch.tensor(numbers, device="cpu")).long())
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


def holders_of(weights: Sequence[Weight]) -> list[RowGroups]:
    """To reduce over each of these in turn is to reduce over all the ranks that hold a weight."""
    replicas, mirrors, tied = ([weight.holders[kind] for weight in weights] for kind in range(3))
    return [RowGroups(replicas), RowGroups(mirrors), RowGroups(tied, [weight.name for weight in weights])]
