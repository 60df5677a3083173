"""Notices what a script does to its gradients between the step's last backward pass and the step."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from .. import device
from ..engines.layout import Layout, RowGroups
from ..engines.protocol import Arithmetic, Exposed
from ..tensors import ranks
from .folds import Folds
from .gradients import Gradients

DELIVERED, EDITED = "delivered", "edited"


@dataclass(frozen=True)
class Edit:
    # The folds of the gradient that the backward passes had left, unscaled. The engine answers for these.
    delivered: torch.Tensor
    # By how much the script has changed its norm, before any clipping that is known.
    factor: float
    # In how many steps in a row, this one included, it has left nothing of the gradient.
    wipes: int


class EditRecorder:
    def __init__(self, layout: Layout) -> None:
        self._weights = layout.optimized
        self._numbers = {weight: number for number, weight in enumerate(self._weights)}
        self._shards = RowGroups([weight.partitioned_over if weight.is_sharded else None for weight in self._weights])
        self._folds: Folds | None = None
        self._tables: dict[str, torch.Tensor] = {}
        self._wipes = 0

    @property
    def has_delivered(self) -> bool:
        return DELIVERED in self._tables

    def read(self, moment: str, exposed: list[Exposed] | None) -> None:
        if exposed is None:
            return
        self._folds = self._folds or Folds(self._weights, device.current())
        for weight, start, gradient in exposed:
            values = (gradient.to_dense() if gradient.is_sparse else gradient).to(device.current())
            self._folds.add(self._numbers[weight], values, start, with_squares=True)
        self._tables[moment] = self._folds.take(with_squares=True)

    def step_ends(self) -> list[dict[str, torch.Tensor]]:
        """Gives what must be on the host before `edit`."""
        return [self._tables]

    def edit(self, gradients: Gradients, arithmetic: Arithmetic) -> Edit | None:
        """None if the script has left the gradients alone. Every rank must call it."""
        tables, self._tables = self._tables, {}
        if DELIVERED not in tables:
            return None
        delivered = self._whole(tables[DELIVERED], arithmetic)
        if arithmetic.changes_gradients_in_step:
            is_untouched = EDITED in tables and tables[EDITED].equal(tables[DELIVERED])
        else:
            is_untouched = gradients.optimizer_grad.equal(delivered[:, :-1])
        is_wiped = bool(delivered.any()) and not gradients.optimizer_norms.any()
        self._wipes = self._wipes + 1 if is_wiped else 0
        if is_untouched:
            return None
        folds = delivered[:, :-1] / arithmetic.loss_scale
        if arithmetic.clipped_norm is None:
            factor = gradients.optimizer_grad.norm() / folds.norm()
        else:
            factor = float(arithmetic.clipped_norm) * arithmetic.loss_scale / delivered[:, -1].sum().sqrt()
        is_known = factor.isfinite() and factor > 0 and not arithmetic.changes_gradients_in_step
        return Edit(folds, float(factor) if is_known else 1.0, self._wipes)

    def _whole(self, table: torch.Tensor, arithmetic: Arithmetic) -> torch.Tensor:
        """Without a wrapper each rank has its own gradient, and the script is yet to average them."""
        everyone = ranks.world() if arithmetic.leaves_reducing else None
        if not self._shards and ranks.count(everyone) == 1:
            return table
        joined = ranks.on_device(table)
        self._shards.reduce(joined)
        ranks.reduce(joined, everyone)
        return joined.cpu() / ranks.count(everyone)
