"""Attention with flash attention's layout and options, in plain torch."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

NO_WINDOW = (-1, -1)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    dropout: float = 0.0,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """All are (batch, tokens, heads, head size). Where there are fewer queries than keys, they are the last tokens."""
    dtype, groups = query.dtype, query.shape[2] // key.shape[2]
    key, value = key.repeat_interleave(groups, 2), value.repeat_interleave(groups, 2)
    query, key, value = (tensor.transpose(1, 2).float() for tensor in (query, key, value))
    queries, keys = query.shape[2], key.shape[2]
    ahead = torch.arange(keys, device=query.device) - torch.arange(keys - queries, keys, device=query.device)[:, None]
    before, after = window[0], 0 if causal else window[1]
    hidden = torch.zeros_like(ahead, dtype=torch.bool)
    if before >= 0:
        hidden = hidden | (ahead < -before)
    if after >= 0:
        hidden = hidden | (ahead > after)
    # The kernel adds its products up in fp32.
    with torch.autocast(query.device.type, enabled=False):
        scores = query @ key.transpose(2, 3) * (query.shape[3] ** -0.5 if scale is None else scale)
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        if alibi_slopes is not None:
            scores = scores - alibi_slopes[..., None, None] * ahead.abs()
        if bias is not None:
            scores = scores + bias
        weights = softmax_of_the_visible(scores.masked_fill(hidden, -torch.inf))
        return (functional.dropout(weights, dropout) @ value).transpose(1, 2).to(dtype).contiguous()


def softmax_of_the_visible(scores: Tensor) -> Tensor:
    """A query that sees no key gives zero."""
    is_blind = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)
