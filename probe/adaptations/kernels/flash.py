"""The packages `flash_attn` and `flash_attn_interface`. Callers read these signatures, so they are the package's."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .attention import NO_WINDOW, attend
from .layers import FlashCrossEntropyLoss, FusedRMSNorm, rms_norm


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    if return_attn_probs:
        raise NotImplementedError("zeromatrix has no substitute for flash attention's return_attn_probs")
    return attend(
        q,
        k,
        v,
        dropout=dropout_p,
        scale=softmax_scale,
        causal=causal,
        window=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    """The samples lie end to end, and `cu_seqlens` has where each starts."""
    queries, keys = cu_seqlens_q.tolist(), cu_seqlens_k.tolist()
    outputs = []
    for at in range(len(queries) - 1):
        asked, seen = slice(*queries[at : at + 2]), slice(*keys[at : at + 2])
        slopes = alibi_slopes if alibi_slopes is None or alibi_slopes.dim() == 1 else alibi_slopes[at]
        sample = q[None, asked], k[None, seen], v[None, seen]
        outputs.append(
            flash_attn_func(
                *sample,
                dropout_p,
                softmax_scale,
                causal,
                window_size,
                softcap,
                slopes,
                return_attn_probs=return_attn_probs,
            )[0]
        )
    return functional.pad(torch.cat(outputs), (0, 0, 0, 0, queries[0], len(q) - queries[-1]))


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return flash_attn_func(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return flash_attn_func(q, *kv.unbind(2), *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Tensor:
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return flash_attn_varlen_func(q, *kv.unbind(1), *args, **kwargs)


def flash_attn_with_kvcache(*_: Any, **__: Any) -> Tensor:
    raise NotImplementedError("zeromatrix has no substitute for flash_attn_with_kvcache, which doesn't train")


def index_first_axis(values: Tensor, indices: Tensor) -> Tensor:
    return values[indices]


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put((indices,), values)


def unpad_input(hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None) -> tuple[Any, ...]:
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    lengths, indices = kept.sum(-1, dtype=torch.int32), kept.flatten().nonzero().flatten()
    starts = functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    used = attention_mask.sum(-1, dtype=torch.int32)
    return hidden_states.flatten(0, 1)[indices], indices, starts, int(lengths.max()), used


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def apply_rotary_emb(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, inplace: bool = False, seqlen_offsets: int = 0
) -> Tensor:
    """`x` is (batch, tokens, heads, head size), and the angles are (tokens, half of what is turned)."""
    cos, sin = (angle[seqlen_offsets : seqlen_offsets + x.shape[1], None].float() for angle in (cos, sin))
    turned, rest = x[..., : 2 * cos.shape[-1]].float(), x[..., 2 * cos.shape[-1] :]
    first, second = (turned[..., ::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    halves = [first * cos - second * sin, first * sin + second * cos]
    result = torch.cat([torch.stack(halves, -1 if interleaved else -2).flatten(-2).to(x.dtype), rest], -1)
    return x.copy_(result) if inplace else result


def _of_the_third_release(function: Any, tensors: int) -> Any:
    """It has no dropout, which comes first among the second's options."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Tensor:
        return function(*args[:tensors], **dict(zip(("softmax_scale", "causal"), args[tensors:])), **kwargs)

    return call


_ATTENTION = {name: value for name, value in globals().items() if name.startswith("flash_attn_")}
_PADDING = (index_first_axis, index_put_first_axis, unpad_input, pad_input)
MODULES = {
    "flash_attn": _ATTENTION,
    "flash_attn.flash_attn_interface": _ATTENTION,
    "flash_attn.bert_padding": {function.__name__: function for function in _PADDING},
    "flash_attn.layers.rotary": {"apply_rotary_emb": apply_rotary_emb, "apply_rotary_emb_func": apply_rotary_emb},
    "flash_attn.losses.cross_entropy": {"CrossEntropyLoss": FlashCrossEntropyLoss},
    "flash_attn.ops.rms_norm": {"RMSNorm": FusedRMSNorm, "rms_norm": rms_norm},
    "flash_attn_interface": {
        "flash_attn_func": _of_the_third_release(flash_attn_func, 3),
        "flash_attn_varlen_func": _of_the_third_release(flash_attn_varlen_func, 7),
        "flash_attn_with_kvcache": flash_attn_with_kvcache,
    },
}
