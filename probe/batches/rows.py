"""Takes the tensors of a finished batch apart into rows, and puts rows together again."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any, Callable

import torch


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Those that are data, and have rows."""
    if isinstance(value, torch.Tensor):
        if value.dim() and not value.requires_grad and value.layout == torch.strided:
            yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(inner)


def with_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A copy in which those of `tensors_in` are changed, in the same order."""
    if not any(True for _ in tensors_in(value)):
        return value
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Mapping):
        changed: Any = copy.copy(value)
        changed.update({key: with_tensors(inner, change) for key, inner in value.items()})
        return changed
    members = [with_tensors(inner, change) for inner in value]
    return type(value)(*members) if hasattr(value, "_fields") else type(value)(members)


def taken_apart(value: Any, count: int) -> list[list[torch.Tensor | None]]:
    """For each of `count` rows, its stretch of each tensor. Flattened labels have several entries for a row."""
    stretches = [() if len(tensor) % count else tensor.cpu().chunk(count) for tensor in tensors_in(value)]
    return [[own[row].clone() if own else None for own in stretches] for row in range(count)]


def put_into(value: Any, rows: list[list[torch.Tensor | None]]) -> Any:
    """`value` with the tensors that these rows make up. One whose rows don't fit together stays as it is."""
    columns = iter(zip(*rows))

    def joined(own: torch.Tensor) -> torch.Tensor:
        stretches = [stretch for stretch in next(columns, ()) if stretch is not None]
        if len(stretches) < len(rows) or len({stretch.shape[1:] for stretch in stretches}) != 1:
            return own
        return torch.cat(stretches).to(own)

    return with_tensors(value, joined)
