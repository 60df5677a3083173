"""No gradient flows back from a padded position of a transformers model."""

from __future__ import annotations

from typing import Any

import torch

from ..base.patching import Patches, when_imported, wrap
from ..trace.inputs import MASK, without_padding


def apply(patches: Patches) -> None:
    def finishing(finish: Any, model: Any, /, *args: Any, **kwargs: Any) -> None:
        finish(model, *args, **kwargs)
        model.register_forward_hook(_without_padded_positions, with_kwargs=True)

    when_imported("transformers.modeling_utils", lambda module: wrap(module.PreTrainedModel, "post_init", finishing))


def _without_padded_positions(model: Any, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    """Their hidden states become zeros, so the loss too is the same there under any kernel."""
    if isinstance(getattr(output, "last_hidden_state", None), torch.Tensor):
        output.last_hidden_state = without_padding(output.last_hidden_state, kwargs.get(MASK))
    return output
