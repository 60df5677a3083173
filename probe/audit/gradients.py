"""Follows one optimizer step's gradients at both ends: as autograd makes them, and as the optimizer gets them."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch import distributed

from .layout import Layout, Master, Weight
from .ranks import over_peers
from .views import FOLD_WIDTH, fold, square_sum


@dataclass(frozen=True)
class Gradients:
    """A row for each weight. All are unscaled, and the same on every rank that holds the weight."""

    weights: list[Weight]
    # The fold of autograd's gradient, summed over micro-steps and averaged over ranks.
    made: torch.Tensor
    # The size that this fold would have if its terms didn't cancel. Rounding errors are relative to that.
    bulk: torch.Tensor
    # The fold of the gradient that the optimizer got, and that gradient's exact norm.
    used: torch.Tensor
    used_norms: torch.Tensor
    # How many gradients went into each sum.
    terms: int

    @property
    def made_norms(self) -> torch.Tensor:
        """Exact where the optimizer got a multiple of autograd's gradient, and else an estimate."""
        made, used = self.made.norm(dim=1), self.used.norm(dim=1)
        return torch.where(used > 0, self.used_norms * made / used, made)


class GradientWatch:
    def __init__(self, layout: Layout, guarded: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        self._layout, self._guarded = layout, guarded
        self._weights = [weight for weight in layout.weights if weight.optimized]
        self._numbers = {weight: number for number, weight in enumerate(self._weights)}
        self._hooks: dict[Weight, Any] = {}
        # The last column holds a sum of squares.
        self._made: dict[Weight, torch.Tensor] = {}
        self._used: dict[Weight, torch.Tensor] = {}
        self.micro_steps = 0
        # Off outside a backward pass, as `torch.autograd.grad` calls the hooks too.
        self.listening = False
        self.hooks_called = 0

    def hook_weights(self) -> None:
        """Before each backward pass: a weight may have been unfrozen, and the script's own hooks must come first."""
        for weight in self._weights:
            parameter, handle = weight.parameter, self._hooks.get(weight)
            if parameter.requires_grad and (not handle or list(parameter._backward_hooks)[-1:] != [handle.id]):
                if handle:
                    handle.remove()
                self._hooks[weight] = parameter.register_hook(self._guarded(functools.partial(self._made_for, weight)))

    def unhook(self) -> None:
        for handle in self._hooks.values():
            handle.remove()

    def _made_for(self, weight: Weight, gradient: torch.Tensor | None) -> None:
        if self.listening and gradient is not None:
            self.hooks_called += 1
            sums = fold(gradient.to_dense() if gradient.is_sparse else gradient)
            row = torch.cat([sums, sums.square().sum()[None]])
            self._made[weight] = self._made[weight] + row if weight in self._made else row

    def used_by(self, master: Master, gradient: torch.Tensor, factor: float) -> None:
        for piece in master.pieces:
            part = piece.of(gradient)
            self._used[piece.weight] = torch.cat([fold(part, piece.start) * factor, square_sum(part)[None] * factor**2])

    def take(self, loss_scale: float) -> Gradients:
        """Ends the step. Every rank must call it."""
        ranks = distributed.get_world_size(self._layout.peers)
        made, used = over_peers(self._rows(self._made), self._weights), self._rows(self._used)
        if self._layout.partitioned:
            used = over_peers(used, self._weights)
        terms, self.micro_steps = self.micro_steps * ranks, 0
        scale = loss_scale * ranks
        return Gradients(
            self._weights, made[:, :-1] / scale, made[:, -1].sqrt() / scale, used[:, :-1], used[:, -1].sqrt(), terms
        )

    def _rows(self, found: dict[Weight, torch.Tensor]) -> torch.Tensor:
        rows = torch.zeros(len(self._weights), FOLD_WIDTH + 1, dtype=torch.float64, device="cpu")
        for weight, row in found.items():
            rows[self._numbers[weight]] = row.cpu()
        found.clear()
        return rows
