"""One sample as the model gets it, for `--show-sample`."""

from __future__ import annotations

import torch

from zeromatrix.protocol.measurements import SampleToken

from .passes import Pass, PassWatch
from .predictions import UNTRAINED, Prediction
from .rows import Rows


def first_of(watch: PassWatch) -> list[SampleToken]:
    """The first row of the first micro-batch; empty if no tokens were seen."""

    def text(token: int) -> str:
        known = [tokenizer for tokenizer in watch.tokenizers if token < len(tokenizer)]
        return known[0].decode([token]) if known else str(token)

    if not (watch.kept and watch.kept[0].all_tokens):
        return []
    one = watch.kept[0]
    prediction = one.prediction or _of_other_targets(one)
    rows, weights = prediction.rows, _weights(prediction, one)
    return [
        SampleToken(
            token=text(token),
            is_padding=not rows.real[0, at],
            sample=int(rows.samples[0, at]),
            is_learned=at >= prediction.offset and bool(prediction.is_trained[0, at - prediction.offset]),
            target=None if target == UNTRAINED else text(target),
            weight=None if weights is None or target == UNTRAINED else round(float(weights[at]), 2),
        )
        for at, (token, target) in enumerate(zip(rows.tokens[0].tolist(), prediction.targets[0].tolist()))
    ]


def _of_other_targets(one: Pass) -> Prediction:
    """A masked-token model's targets stand at no offset, and a classifier's tokens have none."""
    tokens = one.all_tokens[0]
    rows, nothing = Rows.of(tokens, one.inputs), torch.zeros(2, *tokens.shape, device="cpu")
    head = next((head for head in one.of_role("head").values() if head.shape == nothing.shape), nothing)
    return Prediction(rows, head[0].long().masked_fill(head[1] == 0, UNTRAINED), head[1], 0, tokens.shape[1], 0)


def _weights(prediction: Prediction, one: Pass) -> torch.Tensor | None:
    """A target's gradient is its weight times the chance of any other token. The largest weight is given as 1."""
    logits = next((logits for logits in one.logits if logits.dim() == 2 and len(logits) == prediction.length), None)
    if logits is None or prediction.rows.is_time_first:
        return None
    targets = prediction.targets[0].clamp(min=0)
    places = (torch.arange(len(targets), device="cpu") - prediction.first).clamp(0, len(logits) - 1)
    others = 1 - logits.double().softmax(-1)[places, targets]
    weights = -prediction.gradients[0] / others.clamp(min=1e-9)
    return weights / weights[others > 1e-3].abs().max().clamp(min=1e-30) if (others > 1e-3).any() else None
