"""Which positions an output depends on.

A call is made again, and a gradient is sent back from one position of its output. Where that arrives at the embedding's
output, the position depends on the token. Masked positions get exactly zero.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from ..trace.inputs import named_tensors
from .passes import Pass, PassWatch, embeds_rows
from .replay import Call, float_outputs, hooked
from .rows import Rows

# A scan that subtracts running sums may leave this share of the largest gradient where there should be none.
ROUNDING = 1e-5


@dataclass(frozen=True)
class Question:
    """On what does the output at this row and position depend?"""

    call: Call
    rows: Rows
    row: int
    position: int
    # The length of the output, and the place in it of that position.
    length: int
    place: int


class Layer(NamedTuple):
    """A place in the model at which there is a value for each position."""

    # The module whose code has computed it.
    module: str
    # The child that it was given to, if it is not the module's output.
    given_to: str = ""


@dataclass(frozen=True)
class Reach:
    question: Question
    # For each token, whether the output depends on it.
    reached: torch.Tensor
    # In the order in which they were computed.
    layers: list[Layer]


def questions(watch: PassWatch, one: Pass, count: int) -> list[Question]:
    """Positions along the row that has the most to get wrong. Empty if the pass has no rows that can be told."""
    prediction = one.prediction
    rows = prediction.rows if prediction else _masked_rows(one)
    calls = [call for call in one.calls if _embeds(call, watch) and call.module not in watch.embeddings]
    call = next((call for call in calls if rows and _is_given(call, rows)), calls[0] if calls else None)
    if rows is None or call is None:
        return []
    length, first = (prediction.length, prediction.first) if prediction else (rows.tokens.shape[1], 0)
    # A prefix or an image may attend both ways, and isn't trained.
    can_ask = rows.real & prediction.is_trained if prediction else rows.real.clone()
    has_marks = (~rows.real).any(1).long() + 2 * (can_ask & (rows.samples > 0)).any(1)
    row = int(((has_marks + 1) * can_ask.any(1)).argmax())
    in_a_later_sample = can_ask[row] & (rows.samples[row] > 0)
    positions = (in_a_later_sample if in_a_later_sample.any() else can_ask[row]).nonzero().flatten().tolist()
    spread = [positions[at * len(positions) // count] for at in range(count)] if positions else []
    return [Question(call, rows, row, position, length, position - first) for position in spread]


def _masked_rows(one: Pass) -> Rows | None:
    """An encoder's rows. Only a mask says which way they run, and a square batch may be turned on its way."""
    inputs = one.inputs
    given = [tokens for tokens in one.all_tokens if any(map(tokens.equal, inputs.values()))]
    named = [tensor for name, tensor in inputs.items() if name.endswith("input_ids") and tensor.dim() == 2]
    every = (Rows.of(tokens, inputs) for tokens in [*named, *given] if tokens.shape[0] != tokens.shape[1])
    return next((rows for rows in every if rows.is_real is not None or rows.samples.any()), None)


def _is_given(call: Call, rows: Rows) -> bool:
    tokens = rows.as_given(rows.tokens)
    given = (tensor for _, tensor in named_tensors(call.arguments) if tensor.shape == tokens.shape)
    return any(tensor.cpu().long().equal(tokens) for tensor in given)


def _embeds(call: Call, watch: PassWatch) -> bool:
    return not set(call.module.modules()).isdisjoint(watch.embeddings)


def answer(watch: PassWatch, question: Question, names: dict[Module, str], layer: Layer | None = None) -> Reach | None:
    """Asks about the output of that layer, or of the last. None if no gradient passes from there to the tokens."""
    rows, leaves = question.rows, []
    outputs: dict[Layer | None, torch.Tensor] = {}
    given = rows.as_given(rows.tokens)

    def embedded(module: Module, args: Any, output: torch.Tensor) -> torch.Tensor | None:
        if not (embeds_rows(args, output) and args[0].cpu().long().equal(given)):
            return None
        leaves.append(output.detach().requires_grad_())
        outputs.clear()  # an encoder may have had the same tokens
        return leaves[-1].clone()

    def note(place: Layer, values: Any) -> None:
        for tensor in float_outputs(values)[:2]:
            shape = rows.as_given(tensor).shape[:2] if tensor.dim() == 3 else None
            if leaves and tensor.requires_grad and shape == (len(rows.tokens), question.length):
                outputs.pop(place, None)
                outputs[place] = tensor
                return

    def entered(module: Module, args: Any) -> None:
        note(Layer(running[-1], given_to=names[module]), args)
        running.append(names[module])

    def returned(module: Module, args: Any, output: Any) -> None:
        note(Layer(running.pop()), output)

    running = [""]
    with hooked(dict.fromkeys(watch.embeddings, embedded)), hooked(dict.fromkeys(names, returned), before=entered):
        question.call.again()
    if not outputs:
        return None
    # A sharded model gathers its weights as the gradient passes its layers, so that starts at the top in any case.
    top = list(outputs.values())[-1]
    outputs.get(layer, top).register_hook(functools.partial(_at_one_position, question))
    (gradient,) = torch.autograd.grad(top, leaves[-1], torch.zeros_like(top), allow_unused=True)
    if gradient is None:
        return None
    sizes = rows.as_given(gradient.abs().flatten(2).amax(2).float().cpu())
    return Reach(question, sizes > ROUNDING * sizes.max(), list(filter(None, outputs)))


def _at_one_position(question: Question, gradient: torch.Tensor) -> torch.Tensor:
    sent = torch.zeros_like(gradient)
    direction = torch.randn(sent.shape[2], generator=torch.Generator().manual_seed(0), device="cpu")
    question.rows.as_given(sent)[question.row, question.place] = direction.to(sent)
    return sent
