"""The folds of many weights' gradients, each by the coordinates of the whole weight."""

from __future__ import annotations

import torch

from zeromatrix.protocol.trace import FOLD_WIDTH

from ..engines.layout import Weight
from ..tensors.views import add_square_sum

# A gradient that fills no more rows than this is only copied as it comes, and folded later with all of its size.
FEW_ROWS = 5


class Folds:
    def __init__(self, weights: list[Weight], place: torch.device) -> None:
        self._weights, self._place = weights, place
        by_rows: dict[int, list[int]] = {}
        for number, weight in enumerate(weights):
            rows = -(-weight.size // FOLD_WIDTH)
            by_rows.setdefault(0 if rows > FEW_ROWS or weight.split else rows, []).append(number)
        self._large = set(by_rows.get(0, []))
        # For each count of rows: the weights' numbers, and their values so far. Under 0 these are already folded.
        self._blocks = {
            rows: (torch.tensor(numbers, device="cpu").to(place), self._zeros(len(numbers), rows or 1, FOLD_WIDTH))
            for rows, numbers in by_rows.items()
        }
        self._large_squares = self._zeros(len(self._large))
        self._squares = dict(zip(by_rows.get(0, []), self._large_squares.unbind()))
        self._targets: dict[int, torch.Tensor] = {}
        for rows, numbers in by_rows.items():
            for number, target in zip(numbers, self._blocks[rows][1].flatten(1).unbind()):
                self._targets[number] = target[: weights[number].size].view(weights[number].shape) if rows else target

    def _zeros(self, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.float32, device=self._place)

    def add(self, number: int, values: torch.Tensor, start: int = 0, with_squares: bool = False) -> None:
        """`values` are the gradient of a weight's part, or a stretch of it from `start` on."""
        target = self._targets[number]
        if number not in self._large:
            if values.shape == target.shape:
                target.add_(values)
            else:
                target.view(-1)[start : start + values.numel()].add_(values.reshape(-1))
            return
        weight, flat = self._weights[number], values.reshape(-1)
        if with_squares:
            add_square_sum(self._squares[number], flat)
        weight.add_fold(target, flat, start)

    def take(self, with_squares: bool = False) -> torch.Tensor:
        """A row for each weight, and starts anew. The last column is the sum of the squares of the fold, or
        `with_squares` of the values themselves."""
        table = torch.empty(len(self._weights), FOLD_WIDTH + 1, dtype=torch.float32, device=self._place)
        for rows, (numbers, block) in self._blocks.items():
            folded = block.sum(1) if rows > 1 else block[:, 0]
            if with_squares and not rows:
                squares = self._large_squares
            else:
                squares = torch.linalg.vector_norm(block.flatten(1) if with_squares else folded, dim=1).square()
            table[:, :-1].index_copy_(0, numbers, folded)
            table[:, -1].index_copy_(0, numbers, squares)
            block.zero_()
        self._large_squares.zero_()
        return table
