"""torch's attention over samples that lie end to end, which has no kernel for a CPU."""

from __future__ import annotations

from typing import Any

from torch import Tensor, compiler

from ...base.patching import wrap_everywhere
from .attention import NO_WINDOW
from .flash import flash_attn_varlen_func


def replace(module: Any) -> None:
    wrap_everywhere(module, "varlen_attn", compiler.disable(_attending))


def _attending(
    original: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    max_q: int,
    max_k: int,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    for name in ("return_aux", "seqused_k", "block_table"):
        if options.get(name) is not None:
            raise NotImplementedError(f"zeromatrix has no substitute for varlen_attn with {name}")
    return flash_attn_varlen_func(
        query,
        key,
        value,
        cu_seq_q,
        cu_seq_k,
        max_q,
        max_k,
        softmax_scale=options.get("scale"),
        causal=is_causal,
        window_size=options.get("window_size", NO_WINDOW),
    )
