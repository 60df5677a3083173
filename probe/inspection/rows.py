"""A micro-batch of tokens, with what its other inputs say about padding and packing."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch

Inputs = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Rows:
    """Each tensor is on the host, and has a line for each row and a column for each position."""

    tokens: torch.Tensor
    # False at padding; None if no input says where that is.
    is_real: torch.Tensor | None
    # The number of each position's sample within its row.
    samples: torch.Tensor
    # The model gets them with a line for each position instead.
    is_time_first: bool = False

    @property
    def real(self) -> torch.Tensor:
        return torch.ones_like(self.tokens, dtype=torch.bool) if self.is_real is None else self.is_real

    def as_given(self, tensor: torch.Tensor) -> torch.Tensor:
        """Turns a tensor from the model's order to this one, or back."""
        return tensor.transpose(0, 1) if self.is_time_first else tensor

    @classmethod
    def of(cls, tokens: torch.Tensor, inputs: Inputs, *, is_time_first: bool = False) -> Rows:
        """`inputs` are the model's tensors of whole numbers, by name."""
        if is_time_first:
            return cls(tokens.T, None, torch.zeros_like(tokens.T), is_time_first=True)
        beside = _beside(tokens, inputs)
        mask = beside.get("attention_mask")
        is_real = _unnamed_mask(tokens, inputs) if mask is None else mask != 0
        return cls(tokens, is_real, _samples(tokens, beside, inputs))


def at_an_edge(marked: torch.Tensor) -> torch.Tensor:
    """Those of the marked positions that form a run at the start or the end of their row."""
    return marked.cumprod(1).bool() | marked.flip(1).cumprod(1).flip(1).bool()


def _beside(tokens: torch.Tensor, inputs: Inputs) -> dict[str, torch.Tensor]:
    """The inputs that describe these very tokens, by transformers' names. An encoder and a decoder each have theirs."""
    own_names = [name for name, tensor in inputs.items() if tensor.equal(tokens) and "label" not in name]
    if own_names:
        prefix = own_names[0].rpartition("input_ids")[0]
    else:  # the model has made them from its labels
        prefix = "decoder_" if any(name.endswith("input_ids") for name in inputs) else ""
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in inputs.items()
        if name.startswith(prefix) and tensor.shape == tokens.shape
    }


def _unnamed_mask(tokens: torch.Tensor, inputs: Inputs) -> torch.Tensor | None:
    """A hand-written model's mask, whichever way round: it marks one and the same token, at the rows' edges."""
    if any(name.endswith("input_ids") for name in inputs):
        return None
    for tensor in inputs.values():
        if tensor.shape != tokens.shape or tensor.min() < 0 or tensor.max() > 1:
            continue
        for padding in (tensor == 0, tensor == 1):
            if padding.sum() > 1 and padding.equal(at_an_edge(padding)) and len(tokens[padding].unique()) == 1:
                return ~padding
    return None


def _samples(tokens: torch.Tensor, beside: Inputs, inputs: Inputs) -> torch.Tensor:
    begins = torch.zeros_like(tokens, dtype=torch.bool)
    if "position_ids" in beside:
        positions = beside["position_ids"]
        begins[:, 1:] |= (positions[:, 1:] < positions[:, :-1]) & (positions[:, 1:] == positions.min())
    for name in ("attention_mask", "seq_idx"):  # some libraries number the samples in the mask
        if name in beside:
            numbers = beside[name]
            begins[:, 1:] |= (numbers[:, 1:] > numbers[:, :-1]) & ((numbers[:, :-1] > 0) | (name == "seq_idx"))
    for name, ends in inputs.items():
        if "cu_seq" in name and len(tokens) == 1 and ends.dim() == 1 and ends[-1] == tokens.shape[1]:
            begins[0, ends[(ends > 0) & (ends < tokens.shape[1])]] = True
    if "attention_mask" in beside:
        is_real = beside["attention_mask"] != 0
        begins[:, 1:] &= is_real[:, 1:] & is_real[:, :-1]
    return begins.cumsum(1)
