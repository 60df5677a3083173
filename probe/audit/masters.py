"""Follows a sample of each master, with the optimizer's state for it, through one optimizer step."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..engines.layout import Layout, Master, ParameterGroup, Piece
from ..tensors.sampler import Sample, Sampler
from ..tensors.views import SAMPLE_SIZE, sample_positions

PORTION = 96


@dataclass(frozen=True)
class Snapshot:
    """Sampled coordinates of masters, and the optimizer's state for them: tensors as sampled, and numbers."""

    values: torch.Tensor
    state: dict[str, Any]

    def in_fp64(self, span: slice) -> Snapshot:
        state = {key: value[span].double() if torch.is_tensor(value) else value for key, value in self.state.items()}
        return Snapshot(self.values[span].double(), state)


@dataclass
class Movement:
    """What one optimizer step did to some masters that it treated alike."""

    # One of them, for the optimizer and the dtypes.
    master: Master
    pieces: list[Piece]
    # For each sampled coordinate, the number of its piece.
    owners: torch.Tensor
    settings: dict[str, Any]
    before: Snapshot
    after: Snapshot
    # Whether the optimizer was called for them, and the gradient that they then had, if any.
    stepped: bool
    gradient: torch.Tensor | None
    # The same coordinates in the module afterwards: in its shards, and in the whole weights if it has those too.
    in_module: list[torch.Tensor]

    @functools.cached_property
    def change(self) -> torch.Tensor:
        return self.after.values - self.before.values

    @functools.cached_property
    def _coordinates_for_each_sample(self) -> torch.Tensor:
        sizes = torch.tensor([piece.size for piece in self.pieces], dtype=torch.float64, device="cpu")
        return sizes / self.owners.bincount(minlength=len(self.pieces))

    def in_portions(self) -> Iterator[Movement]:
        """The same in fp64, some pieces at a time, so that the arithmetic on it stays in the processor's cache."""
        firsts = range(0, len(self.pieces), PORTION)
        edges = [*torch.searchsorted(self.owners, _numbers(list(firsts))).tolist(), len(self.owners)]
        for first, span in zip(firsts, map(slice, edges, edges[1:])):
            yield replace(
                self,
                pieces=self.pieces[first : first + PORTION],
                owners=self.owners[span] - first,
                before=self.before.in_fp64(span),
                after=self.after.in_fp64(span),
                gradient=None if self.gradient is None else self.gradient[span].double(),
                in_module=[copy[span].double() for copy in self.in_module],
            )

    def norms(self, values: torch.Tensor) -> torch.Tensor:
        """An estimate of each piece's norm, from `values` at the sampled coordinates."""
        squares = self.owners.bincount(values.square(), minlength=len(self.pieces))
        return (squares * self._coordinates_for_each_sample).sqrt()


@dataclass
class _Reading:
    """A snapshot of all masters that may still be on the device."""

    values: Sample
    state: dict[str, Sample] = field(default_factory=dict)
    # For each master, the keys of its state that are tensors like it, and its state's numbers.
    keys: list[tuple[str, ...]] = field(default_factory=list)
    numbers: list[dict[str, float]] = field(default_factory=list)
    # Numbers that the optimizer keeps on the device, and the master and key of each.
    counters: dict[str, torch.Tensor] = field(default_factory=dict)
    counted: list[tuple[int, str]] = field(default_factory=list)

    def pending(self) -> list[dict[Any, torch.Tensor]]:
        return [self.values, self.counters, *self.state.values()]


def _picked(piece: Piece) -> tuple[torch.Tensor, torch.Tensor]:
    """The positions in a piece that are followed, and the number of each among its weight's samples.

    The ends of a stretch are followed too, under the number SAMPLE_SIZE, so that no rank's piece goes unseen.
    """
    weight = piece.weight
    positions = weight.to_part(sample_positions(weight.size)) - piece.start
    numbers = torch.arange(len(positions), device="cpu")
    if piece.size == weight.size:
        return positions, numbers
    inside = (positions >= 0) & (positions < piece.size)
    ends = positions.new_tensor([0, piece.size - 1])
    return torch.cat([positions[inside], ends]), torch.cat([numbers[inside], torch.full_like(ends, SAMPLE_SIZE)])


def _plain(settings: dict[str, Any]) -> dict[str, Any]:
    """A scheduler may change a rate that is a tensor in place."""
    return {
        key: float(value) if isinstance(value, torch.Tensor) and value.numel() == 1 else value
        for key, value in settings.items()
    }


def _counts_steps_in_last(optimizer: Any) -> bool:
    """DeepSpeed's FusedAdam keeps a group's step count in the state of the last tensor that has a gradient."""
    return any(kind.__name__ == "FusedAdam" and "deepspeed" in kind.__module__ for kind in type(optimizer).__mro__)


class MasterRecorder:
    def __init__(self, layout: Layout) -> None:
        self._masters, self._weights = layout.masters, layout.optimized
        self._slots = {id(master.tensor): slot for slot, master in enumerate(self._masters)}
        self._pieces = [piece for master in self._masters for piece in master.pieces]
        picked = {piece: _picked(piece) for piece in self._pieces}
        self._sampler = Sampler(
            [master.values.numel() for master in self._masters],
            [torch.cat([picked[each][0] + each.start_in_master for each in master.pieces]) for master in self._masters],
        )
        shards = [piece.weight.shard() for piece in self._pieces]
        self._shard_sampler = Sampler(
            [shard.numel() for _, shard in shards],
            [picked[piece][0] + piece.start - start for piece, (start, _) in zip(self._pieces, shards)],
        )
        self._part_sampler = None
        if any(piece.weight.is_sharded for piece in self._pieces):
            self._part_sampler = Sampler(
                [piece.weight.part_size for piece in self._pieces],
                [picked[piece][0] + piece.start for piece in self._pieces],
            )
        self._counts = _numbers([len(picked[piece][0]) for piece in self._pieces])
        self._owners = torch.repeat_interleave(self._counts)
        self._master_of_piece = torch.repeat_interleave(_numbers([len(master.pieces) for master in self._masters]))
        rows = {weight: row * (SAMPLE_SIZE + 1) for row, weight in enumerate(self._weights)}
        self._cells = torch.cat([_numbers([]), *(picked[piece][1] + rows[piece.weight] for piece in self._pieces)])
        self._groups = {weight.group for weight in self._weights if weight.group} | {
            each.group for each in self._masters
        }

    def _read(self) -> _Reading:
        values = {slot: master.values for slot, master in enumerate(self._masters)}
        reading = _Reading(self._sampler.take(values))
        state: dict[str, dict[int, torch.Tensor]] = {}
        counters = []
        for slot, master in enumerate(self._masters):
            shape, keys, numbers = values[slot].shape, [], {}
            for key, value in master.state.items():
                if isinstance(value, (int, float)):
                    numbers[key] = float(value)
                elif not isinstance(value, torch.Tensor):
                    continue
                elif key != "step" and value.shape == shape:
                    state.setdefault(key, {})[slot] = value.to_dense() if value.is_sparse else value
                    keys.append(key)
                elif value.numel() == 1 and value.is_cpu:
                    numbers[key] = value.item()
                elif value.numel() == 1:
                    counters.append(value.reshape(()))
                    reading.counted.append((slot, key))
            reading.keys.append(tuple(keys))
            reading.numbers.append(numbers)
        reading.state = {key: self._sampler.take(tensors) for key, tensors in state.items()}
        reading.counters = {"all": torch.stack(counters).float()} if counters else {}
        return reading

    def step_starts(self) -> None:
        self._settings: dict[ParameterGroup, dict[str, Any]] = {each: _plain(each.settings) for each in self._groups}
        self._before = self._read()
        # For each master that the optimizer was called for, whether it had a gradient.
        self._stepped: dict[int, bool] = {}
        self._step_counted_in: dict[int, int] = {}
        self._gradients: list[Sample] = []

    def optimizer_starts(self, optimizer: Any, factor: float) -> list[tuple[Master, torch.Tensor]]:
        """Gives the masters that it is about to step for the first time, with their gradients."""
        gradients: dict[int, torch.Tensor] = {}
        for group in optimizer.param_groups:
            own = {}
            for tensor in group["params"]:
                slot = self._slots.get(id(tensor))
                if slot is not None and slot not in self._stepped:
                    gradient = self._masters[slot].gradient
                    self._stepped[slot] = gradient is not None
                    if gradient is not None:
                        own[slot] = gradient.to_dense() if gradient.is_sparse else gradient
            if own and _counts_steps_in_last(optimizer):
                self._step_counted_in.update(dict.fromkeys(own, list(own)[-1]))
            gradients.update(own)
        self._gradients.append({at: values.mul_(factor) for at, values in self._sampler.take(gradients).items()})
        return [(self._masters[slot], gradient) for slot, gradient in gradients.items()]

    def step_ends(self) -> list[dict[Any, torch.Tensor]]:
        """Gives what must be on the host before `movements`."""
        self._after = self._read()
        self._shards = self._shard_sampler.take({at: piece.weight.shard()[1] for at, piece in enumerate(self._pieces)})
        parts = [piece.weight.part() for piece in self._pieces] if self._part_sampler else []
        self._has_part = [part is not None for part in parts]
        present = {at: part for at, part in enumerate(parts) if part is not None}
        self._parts = self._part_sampler.take(present) if self._part_sampler else {}
        return [*self._before.pending(), *self._after.pending(), *self._gradients, self._shards, self._parts]

    def weight_settings(self) -> list[dict[str, Any]]:
        return [self._settings[weight.group] for weight in self._weights if weight.group]

    def movements(self) -> tuple[list[Movement], torch.Tensor, torch.Tensor]:
        """Ends the step. Also gives this rank's share of the tables of the masters before and after it."""
        readings = self._before, self._after
        for reading in readings:
            for (slot, key), value in zip(reading.counted, reading.counters["all"].tolist() if reading.counted else ()):
                reading.numbers[slot][key] = value
            for slot, last in self._step_counted_in.items():
                reading.numbers[slot] = reading.numbers[last]
        joined = self._sampler.joined
        before, after = (
            Snapshot(joined(each.values), {key: joined(sample) for key, sample in each.state.items()})
            for each in readings
        )
        samples: Sample = {}
        for sample in self._gradients:
            samples.update({at: samples[at] + values if at in samples else values for at, values in sample.items()})
        gradient, in_module = joined(samples), [self._shard_sampler.joined(self._shards)]
        if self._part_sampler and self._parts:
            has_part = torch.tensor(self._has_part, device="cpu")[self._owners]
            in_module.append(torch.where(has_part, self._part_sampler.joined(self._parts), in_module[0]))
        movements = [self._movement(slots, before, after, gradient, in_module) for slots in self._treated_alike()]
        del self._before, self._after, self._gradients, self._shards, self._parts
        return movements, self._table(before.values), self._table(after.values)

    def _treated_alike(self) -> list[list[int]]:
        cohorts: dict[Any, list[int]] = {}
        before, after = self._before, self._after
        for slot, master in enumerate(self._masters):
            steps = before.numbers[slot].get("step"), after.numbers[slot].get("step")
            key = (
                master.group,
                master.tensor.dtype,
                self._stepped.get(slot),
                before.keys[slot],
                after.keys[slot],
                steps,
            )
            cohorts.setdefault(key, []).append(slot)
        return list(cohorts.values())

    def _movement(
        self, slots: list[int], before: Snapshot, after: Snapshot, gradient: torch.Tensor, in_module: list[torch.Tensor]
    ) -> Movement:
        first, masters = slots[0], [self._masters[slot] for slot in slots]
        owners, own = self._owners, slice(None)
        if len(slots) < len(self._masters):
            mine = torch.isin(self._master_of_piece, _numbers(slots))
            counts = self._counts[mine]
            owners = torch.repeat_interleave(counts)
            shifts = self._counts.cumsum(0)[mine] - counts.cumsum(0)
            own = torch.arange(len(owners), device="cpu") + shifts[owners]

        def narrowed(snapshot: Snapshot, reading: _Reading) -> Snapshot:
            state = {key: snapshot.state[key][own] for key in reading.keys[first]}
            return Snapshot(snapshot.values[own], {**state, **reading.numbers[first]})

        return Movement(
            masters[0],
            [piece for master in masters for piece in master.pieces],
            owners,
            self._settings[masters[0].group],
            narrowed(before, self._before),
            narrowed(after, self._after),
            first in self._stepped,
            gradient[own] if self._stepped.get(first) else None,
            [copy[own] for copy in in_module],
        )

    def _table(self, values: torch.Tensor) -> torch.Tensor:
        table = torch.zeros(len(self._weights), SAMPLE_SIZE + 1, dtype=torch.float32, device="cpu")
        table.view(-1).index_copy_(0, self._cells, values.float())
        return table[:, :-1]


def _numbers(numbers: list[int]) -> torch.Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device="cpu")
