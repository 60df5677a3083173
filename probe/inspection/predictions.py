"""What each position is trained to predict.

The largest entry of the gradient at a position's logits is its target, whatever the loss. A position without a gradient
is not trained.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

from .rows import Inputs, Rows

UNTRAINED = -1
NEXT = 1
# A head predicts the token at an offset if so many of its targets are that token. Label smoothing costs a few.
LEAST_SHARE, FEWEST_TARGETS = 0.8, 3
OFFSETS = (NEXT, 0, 2, 3, 4)


def summed_up(gradient: torch.Tensor) -> torch.Tensor:
    """For each position, the token with the largest gradient, and that gradient: below 0 if the token is rewarded."""
    lowest, highest = gradient.min(-1), gradient.max(-1)
    # Where the model is sure of one wrong token, the two are equal but for rounding.
    is_punished = highest.values > -1.05 * lowest.values
    tokens = torch.where(is_punished, highest.indices, lowest.indices)
    return torch.stack([tokens.float(), torch.where(is_punished, highest.values, lowest.values).float()])


@dataclass(frozen=True)
class Prediction:
    """One head's targets in one micro-batch. The tensors have the shape of `rows.tokens`."""

    rows: Rows
    targets: torch.Tensor
    gradients: torch.Tensor
    # How far ahead of a position its target stands.
    offset: int
    # How many positions the logits have, and the position of the first. A model may cut some off, or add a prefix.
    length: int
    first: int

    @property
    def is_whole(self) -> bool:
        """Whether it has every position that could have a target. A loss may take the logits a stretch at a time."""
        return self.length >= self.targets.shape[1] - 1

    @property
    def is_trained(self) -> torch.Tensor:
        return self.targets != UNTRAINED


def predicted(all_tokens: Sequence[torch.Tensor], heads: Sequence[torch.Tensor], inputs: Inputs) -> Prediction | None:
    """None unless a head predicts its input's own tokens. `heads` are `summed_up`, and a decoder's tokens come last."""
    matches = [
        match
        for tokens in reversed(all_tokens)
        for is_time_first in (False, True)
        for head in heads
        if head.isfinite().all()
        for match in _matches(Rows.of(tokens, inputs, is_time_first=is_time_first), head)
    ]
    offsets = {match.offset for match in matches}
    if NEXT in offsets:
        return next(match for match in matches if match.offset == NEXT)
    # Heads that each look another step ahead are meant so, as Medusa's on a frozen model.
    return matches[0] if offsets in ({0}, {2}) else None


def _matches(rows: Rows, head: torch.Tensor) -> Iterator[Prediction]:
    count, width = rows.tokens.shape
    if head.dim() == 2 and head.shape[1] % count == 0:  # the logits were flattened
        head = head.reshape(2, -1, count) if rows.is_time_first else head.reshape(2, count, -1)
    if head.dim() != 3 or len(rows.as_given(head[0])) != count:
        return
    tokens, gradients = rows.as_given(head[0]).long(), rows.as_given(head[1])
    length = tokens.shape[1]
    for first, offsets in _alignments(length, width).items():
        margins = (first, width - length - first)
        targets = functional.pad(tokens.masked_fill(gradients == 0, UNTRAINED), margins, value=UNTRAINED)
        shares = {offset: _share(rows.tokens, targets, offset) for offset in offsets}
        offset = max(shares, key=lambda offset: shares[offset])
        if shares[offset] >= LEAST_SHARE:
            yield Prediction(rows, targets, functional.pad(gradients, margins), offset, length, first)


def _alignments(length: int, width: int) -> dict[int, tuple[int, ...]]:
    """Where the first of the logits may stand among the tokens, and the offsets that could be told there."""
    if length == width:
        return {0: OFFSETS}
    # More logits than tokens most likely have a prefix. Of fewer, nothing says which were cut off.
    after_a_prefix = (NEXT, 2) if length > width else (NEXT,)
    return {0: (NEXT,), width - length - 1: (NEXT,), width - length: after_a_prefix}


def _share(tokens: torch.Tensor, targets: torch.Tensor, offset: int) -> float:
    ahead = tokens[:, offset:]
    targets = targets[:, : ahead.shape[1]]
    count = int((targets != UNTRAINED).sum())
    return int((targets == ahead).sum()) / count if count >= FEWEST_TARGETS else 0.0


def from_labels(inputs: Inputs) -> Prediction | None:
    """For a fused loss, which makes no logits. transformers' causal models shift their labels themselves."""
    tokens, labels = inputs.get("input_ids"), inputs.get("labels")
    if "shift_labels" in inputs:
        targets = inputs["shift_labels"]
    elif labels is not None and labels.dim() == 2:
        targets = functional.pad(labels[:, 1:], (0, 1), value=UNTRAINED)
    else:
        return None
    if tokens is None or tokens.shape != targets.shape:
        return None
    return predicted([tokens], [torch.stack([targets.float(), -(targets >= 0).float()])], inputs)
