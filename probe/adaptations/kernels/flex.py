"""torch's flex attention, which has no backward pass on a CPU."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from ...base.patching import wrap_everywhere
from .attention import softmax_of_the_visible


def replace(module: Any) -> None:
    def attending(_: Any, /, *args: Any, **kwargs: Any) -> Any:
        return flex_attention(module, *args, **kwargs)

    # Compiled, its masks' functions would become one more kernel to build.
    wrap_everywhere(module, "flex_attention", torch.compiler.disable(attending))


def _over_all_places(function: Callable[..., Tensor], scores: Tensor, *leading: Tensor) -> Tensor:
    """Calls a function of a batch's row, a head, a query and a key for each place of `scores`."""
    places = [torch.arange(size, device=scores.device) for size in scores.shape]
    for axis in reversed(range(len(places))):
        of_places = [0 if other == axis else None for other in range(len(places))]
        function = torch.vmap(function, in_dims=(*[0] * len(leading), *of_places))
    return function(*leading, *places)


def flex_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    return_aux: Any = None,
) -> Any:
    groups = query.shape[1] // key.shape[1] if enable_gqa else 1
    key, value = (tensor.float().repeat_interleave(groups, 1) for tensor in (key, value))
    with torch.autocast(query.device.type, enabled=False):
        scores = query.float() @ key.transpose(2, 3) * (query.shape[3] ** -0.5 if scale is None else scale)
        if score_mod is not None:
            scores = _over_all_places(score_mod, scores, scores)
        if block_mask is not None:
            rows, heads = block_mask.kv_num_blocks.shape[:2]
            visible = module.create_mask(block_mask.mask_mod, rows, heads, *scores.shape[2:], device=scores.device)
            scores = scores.masked_fill(~visible, -torch.inf)
        output = (softmax_of_the_visible(scores) @ value).to(query.dtype)
    if return_aux is not None:
        lse, most = scores.logsumexp(-1) if return_aux.lse else None, scores.amax(-1) if return_aux.max_scores else None
        return output, module.AuxOutput(lse, most)
    return (output, scores.logsumexp(-1)) if return_lse else output
