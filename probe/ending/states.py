"""Holds the state dicts that a script saves against its weights."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from zeromatrix.protocol.checks import Outcome

from ..base.wording import some
from ..tensors.views import checksum
from .fingerprints import fingerprint, fingerprints, is_whole, sampled
from .history import WeightHistory

# Parts of a name that wrappers add, and that one side may lack.
WRAPPING = re.compile(r"\b(module|_orig_mod|_checkpoint_wrapped_module|default(_\d+)?|modules_to_save)\.")
OPTIMIZER_STATE = ("exp_avg", "exp_avg_sq", "momentum_buffer")
DEEPEST = 4


@dataclass(frozen=True)
class SavedState:
    """What one file holds of the trained weights, by their names."""

    file: str
    # Those that had moved by then.
    due: list[str]
    trained: set[str]
    # It has a tensor of that name, but with the first values, or with none.
    untrained: set[str]
    empty: set[str]
    # For each other model that was alive, the share of its weights that the file holds.
    of_others: dict[str, float]
    has_weights: bool


def tensors_in(content: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(content, torch.Tensor):
        yield name, content
    elif isinstance(content, torch.nn.Module):
        yield from content.named_parameters(name)
    elif depth < DEEPEST and isinstance(content, (Mapping, list, tuple)):
        for key, inner in content.items() if isinstance(content, Mapping) else enumerate(content):
            if key not in OPTIMIZER_STATE:
                yield from tensors_in(inner, f"{name}.{key}".lstrip("."), depth + 1)


def read(
    file: str, content: Any, history: WeightHistory, model: torch.nn.Module, others: Mapping[str, Sequence[Any]]
) -> SavedState:
    """`others` are the weights of the other live models, by the model's name."""
    tensors = {WRAPPING.sub("", name): tensor for name, tensor in tensors_in(content)}
    values = {name: sampled(tensor) for name, tensor in tensors.items() if is_whole(tensor)}
    held = set(map(fingerprint, values.values()))
    live = {name: weight for name, weight in model.named_parameters() if is_whole(weight)}
    by_ending: dict[str, list[str]] = {}
    for key in tensors:
        parts = key.split(".")
        for at in range(len(parts)):
            by_ending.setdefault(".".join(parts[at:]), []).append(key)
    trained, untrained, empty, has_weights = set(), set(), set(), False
    for name, first in history.untrained.items():
        keys = by_ending.get(WRAPPING.sub("", name), [])
        has_weights |= bool(keys)
        # The script may have changed it since the last step, as by loading an average into it.
        now = fingerprints(sampled(live[name])) if name in live and live[name].numel() == history.sizes[name] else set()
        # First, as a weight that has moved by less than a 16-bit rounding is saved with its first values.
        if held & (history.trained[name] | now):
            trained.add(name)
        elif keys and all(key in values and checksum(values[key]) == first for key in keys):
            untrained.add(name)
        elif keys and not any(tensors[key].numel() for key in keys):
            empty.add(name)
    of_others = {name: _share_held(weights, held) for name, weights in others.items()}
    return SavedState(
        file=file,
        due=list(history.untrained),
        trained=trained,
        untrained=untrained,
        empty=empty,
        of_others=of_others,
        # A few may match by chance, as a norm's weights that are still 1 when rounded.
        has_weights=has_weights or len(trained) > len(history.untrained) / 4,
    )


def _share_held(weights: Sequence[Any], held: set[int]) -> float:
    whole = [weight for weight in weights if is_whole(weight)]
    return sum(bool(held & fingerprints(sampled(weight))) for weight in whole) / max(len(whole), 1)


def judged(states: Sequence[SavedState]) -> Outcome | None:
    """All files together, as a model may be saved in parts. None if no file is of the model."""
    if not (states := [state for state in states if state.has_weights]):
        return None
    files = some(list(dict.fromkeys(state.file for state in states)))
    trained = set().union(*(state.trained for state in states))
    last = states[-1]
    missing = [name for name in last.due if name not in trained]
    if not missing:
        return Outcome("passed", 0, 0, f"{files} holds the trained weights")
    for names, what in ((last.empty, "empty tensors in place of"), (last.untrained, "the untrained values of")):
        # An average that has hardly begun to move is a live model, and an untrained copy of the model is not.
        is_average = any(share == 1 for share in last.of_others.values()) and len(last.untrained) < len(missing)
        if (wrong := [name for name in missing if name in names]) and not is_average:
            detail = f"{last.file} holds {what} {len(wrong)} of the {len(last.due)} trained weights"
            return Outcome("failed", len(wrong), 0, f"{detail}: {some(wrong)}")
    if other := next((name for state in states for name, share in state.of_others.items() if share == 1), ""):
        return Outcome("passed", 0, 0, f"{files} holds the weights of {other}")
    if not trained:
        return Outcome("skipped", detail=f"{files} holds values that no live model had, such as shards or an average")
    detail = f"{files} lacks {len(missing)} of the {len(last.due)} trained weights: {some(missing)}"
    return Outcome("warning", len(missing), 0, detail, cause="warning")
