"""Follows a sample of each weight, with the optimizer's state for it, through one optimizer step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from .layout import Master, Weight
from .views import sample, sample_positions


@dataclass(frozen=True)
class Snapshot:
    """A master's sampled coordinates, and the optimizer's state: tensors as sampled, and numbers."""

    values: torch.Tensor
    state: dict[str, Any]


class MasterSample:
    """The same coordinates of a master at every step: some from each of its pieces."""

    def __init__(self, master: Master) -> None:
        self.master = master
        self._in_piece = [sample_positions(piece.size) for piece in master.pieces]
        self.positions = torch.cat([at + piece.start_in_master for piece, at in zip(master.pieces, self._in_piece)])
        self._counts = [len(at) for at in self._in_piece]

    def snapshot(self) -> Snapshot:
        shape, state = self.master.tensor.shape, {}
        for key, value in self.master.state.items():
            if isinstance(value, torch.Tensor) and value.shape == shape and key != "step":
                state[key] = sample(value.to_dense() if value.is_sparse else value, self.positions)
            elif isinstance(value, (int, float)) or (isinstance(value, torch.Tensor) and value.numel() == 1):
                state[key] = float(value)
        return Snapshot(sample(self.master.tensor, self.positions), state)

    def in_module(self) -> list[torch.Tensor]:
        """The same coordinates of the module's own copies: its shard, and the whole weight where ZeRO-3 keeps one."""
        shards, wholes = [], []
        for piece, at in zip(self.master.pieces, self._in_piece):
            start, shard = piece.weight.shard()
            shards.append(sample(shard, at + piece.start - start))
            whole = piece.weight.whole()
            wholes.append(shards[-1] if whole is None else sample(whole, at + piece.start))
        return [torch.cat(shards), torch.cat(wholes)]

    def norms(self, values: torch.Tensor) -> torch.Tensor:
        """An estimate of each piece's norm, from `values` at the sampled coordinates."""
        parts = zip(values.split(self._counts), self.master.pieces)
        return torch.stack([(part.square().mean() * piece.size).sqrt() for part, piece in parts])


@dataclass
class Movement:
    """What one optimizer step did to one master."""

    sample: MasterSample
    settings: dict[str, Any]
    before: Snapshot
    after: Snapshot | None = None
    # Whether the optimizer was called for it, and the gradient that it then had, if any.
    stepped: bool = False
    gradient: torch.Tensor | None = None

    @property
    def change(self) -> torch.Tensor:
        assert self.after is not None
        return self.after.values - self.before.values


def shard_sample(weight: Weight) -> torch.Tensor:
    shard = weight.shard()[1]
    return sample(shard, sample_positions(shard.numel()))
