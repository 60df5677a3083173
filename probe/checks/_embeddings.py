"""What the checks of a language model say of one in which they find no token embedding."""

from __future__ import annotations

import torch

from zeromatrix.protocol.checks import Outcome

from ..audit.audit import Audit
from ..inspection.language import why_hidden
from ._subject import not_applicable


def without_embeddings(audit: Audit) -> Outcome:
    """For a model that has no `torch.nn.Embedding`. Tensor parallelism puts a class of its own in that one's place."""
    tables = [
        type(module).__name__
        for module in audit.engine.module.modules()
        if "Embedding" in type(module).__name__ and isinstance(getattr(module, "weight", None), torch.Tensor)
    ]
    if not tables:
        return not_applicable("the model takes no tokens")
    return Outcome("skipped", detail=why_hidden(audit) or f"zeromatrix doesn't know its embedding, a {tables[0]}")
