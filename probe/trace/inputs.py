"""Marks of each step's samples. They are sums over the samples, so no split of the batch changes them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from zeromatrix.protocol.measurements import InputMarks
from zeromatrix.protocol.trace import CHECKSUM_PRIME as PRIME

from ..audit.watcher import AuditedStep, Watcher
from ..engines.protocol import Engine
from ..tensors import ranks
from ..tensors.views import to_host
from .sketches import sketches

MOST_INPUTS = 16
# Of one sample: whole numbers, such as tokens, and other values.
MOST_TOKENS, MOST_VALUES = 1 << 17, 256
BAG_WIDTH, FIRST_TOKENS = 16, 2
MASK, POSITIONS = "attention_mask", "position_ids"


class InputWatch(Watcher):
    """With `is_replayed`, the samples are known to be another run's, and only their places are in question."""

    def __init__(self, *, is_replayed: bool = False) -> None:
        self._is_replayed = is_replayed
        self.marks: dict[str, InputMarks] = {}
        self._are_tokens: dict[str, bool] = {}
        self._steps = 0
        # The running step's inputs, a sample in each row, by the number of the call and the name.
        self._rows: dict[tuple[int, str], torch.Tensor] = {}
        self._calls = self._calls_before_backward = 0

    def engine_started(self, engine: Engine) -> None:
        self._mesh = engine.mesh

    def forward_starts(self, arguments: dict[Any, Any]) -> None:
        self._calls += 1
        for name, tensor in named_tensors(arguments):
            if name not in self._are_tokens and len(self._are_tokens) < MOST_INPUTS:
                self._are_tokens[name] = not (tensor.is_floating_point() or tensor.is_complex())
            if name in self._are_tokens:
                rows = tensor.detach().reshape(len(tensor), -1)
                stride = rows.shape[1] // (MOST_TOKENS if self._are_tokens[name] else MOST_VALUES) | 1
                self._rows[self._calls, name] = rows[:, ::stride].real.to(torch.float32, copy=True)

    def gradient_made(self) -> None:
        self._calls_before_backward = self._calls

    def passes_discarded(self) -> None:
        self._rows = {key: rows for key, rows in self._rows.items() if key[0] > self._calls_before_backward}

    def step_ends(self, step: AuditedStep) -> None:
        to_host(self._rows)
        stretches = ranks.gathered(self._rows, self._mesh.sequence)
        self._rows = {key: _whole_sequences([each[key] for each in stretches if key in each]) for key in self._rows}
        if self._mesh.leads_its_samples:
            self._mark_step()
        self._rows = {}

    def _mark_step(self) -> None:
        self._steps += 1
        for name, are_tokens in self._are_tokens.items():
            each = self.marks.setdefault(name, InputMarks(are_tokens))
            each.sizes += [0] * (self._steps - len(each.sizes))
            each.checksums += [0] * (self._steps - len(each.checksums))
            each.bags += [[0.0] * BAG_WIDTH for _ in range(self._steps - len(each.bags))]
        for (call, name), rows in self._rows.items():
            within = name[: name.rfind(".") + 1]  # the inputs may come in one dict
            own, mask = self.marks[name], self._rows.get((call, within + MASK), self._rows.get((call, MASK)))
            own.sizes[-1] += rows.numel()
            if own.are_tokens:
                mask = mask if mask is not None and mask.shape == rows.shape else None
                positions = self._rows.get((call, within + POSITIONS))
                is_packed = positions is not None and positions.shape == rows.shape and (positions[:, 1:] == 0).any()
                if self._is_replayed and mask is None and not is_packed:
                    rows = rows[:, :FIRST_TOKENS]  # what follows may be padding, or be cut off from the longest alone
                checksum, bag = _of_tokens(*_unpacked(rows, mask, positions)) if is_packed else _of_tokens(rows, mask)
                own.checksums[-1] = (own.checksums[-1] + checksum) % PRIME
            else:
                bag = _of_values(rows)
            own.bags[-1] = [was + more for was, more in zip(own.bags[-1], bag)]


def _whole_sequences(stretches: list[torch.Tensor]) -> torch.Tensor:
    """Under sequence parallelism a rank is given a stretch of each sample, or all of it."""
    first, *others = stretches
    is_whole = all(each.equal(first) for each in others) or any(len(each) != len(first) for each in others)
    return first if is_whole else torch.cat(stretches, dim=1)


def named_tensors(value: Any, name: str = "") -> list[tuple[str, torch.Tensor]]:
    """The tensors in a call's arguments or result. Single numbers are left out, as a framework adds those itself."""
    found = []
    if isinstance(value, torch.Tensor):
        if value.dim() and value.numel() and value.layout == torch.strided and not value.is_nested:
            found.append((name, value))
    elif isinstance(value, (Mapping, list, tuple)):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value[:MOST_INPUTS]):
            found += named_tensors(inner, f"{name}.{key}".lstrip("."))
    return found


def without_padding(values: torch.Tensor, mask: Any) -> torch.Tensor:
    """With zeros at the padded positions, where attention may leave anything."""
    if isinstance(mask, torch.Tensor) and values.dim() == 3 and values.shape[:2] == mask.shape:
        return values.masked_fill(mask[:, :, None].to(values.device) == 0, 0)
    return values


def _scrambled(numbers: torch.Tensor) -> torch.Tensor:
    numbers = (numbers % PRIME * 48271 + 12345) % PRIME
    return (numbers * numbers % PRIME * 16807 + numbers) % PRIME


def _unpacked(rows: torch.Tensor, mask: torch.Tensor | None, positions: Any) -> tuple[torch.Tensor, Any]:
    """With a row for each sample, as a flattened batch has the same samples in whatever split."""
    starts = positions == 0
    starts[:, 0] = True
    kept = torch.ones_like(starts) if mask is None else mask != 0
    edges = starts[kept].nonzero().flatten().tolist()[1:]
    # Padding may be numbered as a sample of its own, and is one token repeated.
    samples = [sample for sample in rows[kept].tensor_split(edges) if (sample != sample[:1]).any()]
    if not samples:
        return rows[:0], None
    masks = pad_sequence([torch.ones_like(sample) for sample in samples], batch_first=True)
    return pad_sequence(samples, batch_first=True), None if mask is None else masks


def _of_tokens(rows: torch.Tensor, mask: torch.Tensor | None) -> tuple[int, list[float]]:
    """A checksum of the unpadded samples, and a bag of their tokens that a small edit of each hardly moves."""
    rows = rows.long()
    # Without a mask, the zeros and the ignored labels at a sample's end count as padding.
    kept = ((rows > 0).flip(1).cumsum(1).flip(1) > 0).long() if mask is None else (mask != 0).long()
    tokens = _scrambled(rows)
    samples = (_scrambled(tokens + _scrambled(kept.cumsum(1))) * kept).sum(1)
    signs = ((tokens // BAG_WIDTH % 2 * 2 - 1) * kept).double().reshape(-1)
    bag = signs.new_zeros(BAG_WIDTH).index_add_(0, (tokens % BAG_WIDTH).reshape(-1), signs)
    return int(_scrambled(samples).sum()) % PRIME, bag.tolist()


def _of_values(rows: torch.Tensor) -> list[float]:
    """Far fewer numbers than one sample has, so that none can be worked out from them."""
    width = max(1, min(BAG_WIDTH, rows.shape[1] // 4))
    summed = rows.nan_to_num(0, 0, 0).clamp(-1e9, 1e9).double().sum(0)
    return [*sketches(summed[None])[0, :width].tolist(), *[0.0] * (BAG_WIDTH - width)]
