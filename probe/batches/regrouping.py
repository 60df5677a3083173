"""The recorded batches of all ranks, as one rank of another run gets them."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from zeromatrix.protocol.changes import DEALT, DOUBLED, IN_TURN, JOINED, Changes

Batch = list[Any]


@dataclass
class Epoch:
    batches: list[Batch] = field(default_factory=list)
    is_exhausted: bool = False


@dataclass
class Stream:
    """The samples that one dataset gave one rank, or that entered its model."""

    epochs: list[Epoch] = field(default_factory=list)
    batches_per_step: int = 0
    # That of its loader, if it has one.
    length: int | None = None


def regrouped(by_rank: list[Stream], rank: int, changes: Changes) -> Stream:
    first, how = by_rank[0], changes.regrouping
    epochs = []
    for of_ranks in zip(*(stream.epochs for stream in by_rank)):
        at_once = list(zip(*(epoch.batches for epoch in of_ranks)))
        if how == JOINED:
            batches = [list(itertools.chain(*group)) for group in at_once]
        elif how == IN_TURN:
            batches = list(itertools.chain(*at_once))
        else:
            batches = _within_steps(of_ranks[rank].batches, first.batches_per_step, is_dealt=how == DEALT)
        copies = 2 if DOUBLED in changes else 1
        epochs.append(Epoch([batch * copies for batch in batches], of_ranks[0].is_exhausted))
    factor = len(by_rank) if how == IN_TURN else 1
    return Stream(epochs, first.batches_per_step * factor, first.length and first.length * factor)


def _within_steps(batches: list[Batch], per_step: int, *, is_dealt: bool) -> list[Batch]:
    """Dealt, the micro-batches have other samples, and differ as much as they can in their number of tokens."""
    changed = []
    for start in range(0, len(batches), per_step):
        step = batches[start : start + per_step]
        if not is_dealt:
            changed += [batch[::-1] for batch in reversed(step)]
            continue
        # Where all have one length, each micro-batch gets some samples of every other.
        mixed = [batch[at] for at in range(max(map(len, step))) for batch in reversed(step) if at < len(batch)]
        samples = iter(sorted(mixed, key=_tokens_in))
        changed += [list(itertools.islice(samples, len(batch))) for batch in step]
    return changed


def _tokens_in(sample: Any) -> int:
    """Padding and ignored labels count as little as can be told."""
    if isinstance(sample, str):
        return len(sample)
    if isinstance(sample, Mapping):
        return sum(map(_tokens_in, sample.values()))
    if isinstance(sample, (list, tuple)):
        return sum(map(_tokens_in, sample))
    if hasattr(sample, "dtype") and hasattr(sample, "tolist"):
        if "float" in str(sample.dtype):
            return sum(sample.shape)
        return int((sample > 0).sum() - (sample < 0).sum()) if "int" in str(sample.dtype) else 0
    return int(sample > 0) - int(sample < 0) if isinstance(sample, int) else 0
