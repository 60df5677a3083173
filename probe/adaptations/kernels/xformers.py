"""The package `xformers`: its attention, with the masks that training uses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .attention import attend


class AttentionBias:
    def visible(self, queries: int, keys: int) -> Tensor:
        raise NotImplementedError


class LowerTriangularMask(AttentionBias):
    def visible(self, queries: int, keys: int) -> Tensor:
        return torch.ones(queries, keys, dtype=torch.bool).tril()


class BlockDiagonalMask(AttentionBias):
    def __init__(self, queries: Sequence[int], keys: Sequence[int]) -> None:
        self._lengths = list(queries), list(keys)

    @classmethod
    def from_seqlens(cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, **_: Any) -> Any:
        return cls(q_seqlen, q_seqlen if kv_seqlen is None else kv_seqlen)

    def make_causal(self) -> BlockDiagonalCausalMask:
        return BlockDiagonalCausalMask(*self._lengths)

    def _block(self, queries: int, keys: int) -> Tensor:
        return torch.ones(queries, keys, dtype=torch.bool)

    def visible(self, queries: int, keys: int) -> Tensor:
        return torch.block_diag(*map(self._block, *self._lengths))


class BlockDiagonalCausalMask(BlockDiagonalMask):
    def _block(self, queries: int, keys: int) -> Tensor:
        return super()._block(queries, keys).tril()


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any = None,
    p: float = 0.0,
    scale: float | None = None,
    **_: Any,
) -> Tensor:
    """They are (batch, tokens, heads, head size), or have no heads, or have groups of heads."""
    if isinstance(attn_bias, AttentionBias):
        attn_bias = torch.where(attn_bias.visible(query.shape[1], key.shape[1]), 0.0, -torch.inf).to(query.device)
    elif attn_bias is not None:
        attn_bias = attn_bias.reshape(len(query), -1, *attn_bias.shape[-2:])
    with_heads = (tensor.reshape(*tensor.shape[:2], -1, tensor.shape[-1]) for tensor in (query, key, value))
    return attend(*with_heads, dropout=p, scale=scale, bias=attn_bias).view(*query.shape[:-1], -1)


_MASKS = {
    mask.__name__: mask for mask in (AttentionBias, LowerTriangularMask, BlockDiagonalMask, BlockDiagonalCausalMask)
}
_OPERATIONS = {"memory_efficient_attention": memory_efficient_attention, **_MASKS}
MODULES = {"xformers.ops": _OPERATIONS, "xformers.ops.fmha": _OPERATIONS, "xformers.ops.fmha.attn_bias": _MASKS}
