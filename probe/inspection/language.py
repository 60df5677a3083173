"""What the checks of a language model share: its predictions, and why it may not be open to a look."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import torch

from ..audit.audit import Audit
from ..tensors.views import to_host
from .passes import Pass, PassWatch, embeds_rows
from .predictions import Prediction
from .replay import float_outputs, hooked, replaying, without_checkpointing


def why_hidden(audit: Audit) -> str:
    """Why no call of the model can be made again. It is the same on all ranks."""
    if degrees := audit.engine.mesh.degrees:
        return f"the model is split by {' and '.join(degrees)} parallelism"
    if not audit.watcher(PassWatch).kept:
        return "the script's calls of its model were not seen, as when its whole step is compiled"
    return ""


def look_inside(audit: Audit) -> None:
    """A compiled model hides its embeddings and logits, so its first passes are made again uncompiled."""
    watch = audit.watcher(PassWatch)
    if not watch.is_compiled or why_hidden(audit):
        return
    watch.is_compiled = False
    with replaying(audit.engine, watch.modes), without_checkpointing():
        for one in watch.kept:
            _make_again(watch, one)
            to_host(one.tensors)
            one.read(trusts_labels=watch.shifts_labels)


def _make_again(watch: PassWatch, one: Pass) -> None:
    """A loss that the script computes itself has left its gradient at the model's output already."""
    leaves = []

    def as_leaf(module: torch.nn.Module, args: object, output: torch.Tensor) -> torch.Tensor | None:
        if not embeds_rows(args, output):
            return None
        leaves.append(output.detach().requires_grad_())
        return leaves[-1].clone()

    for call in one.calls:
        with hooked(watch.inner_hooks(one)), hooked(dict.fromkeys(watch.embeddings, as_leaf)):
            outputs = float_outputs(call.again())
        losses = [output for output in outputs if output.numel() == 1 and output.requires_grad]
        if losses and leaves:
            torch.autograd.grad(losses[0], leaves, allow_unused=True)


def usual(passes: Sequence[Pass]) -> list[Prediction]:
    """The predictions with the commonest offset. A short row may match by chance, so a rare one counts as none."""
    predictions = [one.prediction for one in passes if one.prediction]
    if not predictions:
        return []
    ((offset, count),) = Counter(prediction.offset for prediction in predictions).most_common(1)
    is_chance = count < sum(one.has_logits for one in passes) / 4
    return [] if is_chance else [prediction for prediction in predictions if prediction.offset == offset]
