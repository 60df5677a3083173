"""Measures what summing the micro-steps in 16 bits costs, by summing their folds that way too."""

from __future__ import annotations

import math

import torch

from zeromatrix.protocol.trace import FOLD_WIDTH

FP32_EPS = torch.finfo(torch.float32).eps


def _round(values: torch.Tensor, eps: float) -> torch.Tensor:
    """Rounds fp32 in place to fewer digits, ties to even. The range stays, as a fold may overflow fp16."""
    dropped = round(math.log2(eps / FP32_EPS))
    bits = values.view(torch.int32)
    bits.add_((bits >> dropped).bitwise_and_(1)).add_((1 << dropped - 1) - 1).bitwise_and_(-1 << dropped)
    return values


class RoundedSum:
    """Takes tables of folds whose last column is the sum of their squares."""

    def __init__(self, eps: float) -> None:
        self._eps = eps
        self.exact: torch.Tensor | None = None
        self._rounded: torch.Tensor | None = None

    def add(self, table: torch.Tensor) -> None:
        if self.exact is None:
            self.exact = table
            return
        if self._eps > FP32_EPS:
            self._rounded = _round((self.exact if self._rounded is None else self._rounded) + table, self._eps)
        self.exact.add_(table)

    def squares(self) -> torch.Tensor:
        """For each weight, the squared error of the rounded sum, and the squared size that it is relative to."""
        assert self.exact is not None
        if self._rounded is None:
            return self.exact.new_zeros(len(self.exact), 2)
        error, size = (
            torch.linalg.vector_norm(table[:, :FOLD_WIDTH], dim=1).square()
            for table in (self._rounded - self.exact, self.exact)
        )
        return torch.stack([error, torch.maximum(size, self.exact[:, -1])], dim=1)
