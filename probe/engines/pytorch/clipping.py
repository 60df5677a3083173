"""Follows the clipping that a script does itself, between its backward pass and its step."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from .weights import is_distributed

# What torch adds to the norm before it divides by that.
TINY = 1e-6
# A script may clip scaled gradients on purpose, to a limit that it has multiplied by the scale.
LEAST_SCALED_LIMIT = 0.05


class _Clip(NamedTuple):
    weights: set[int]
    most: float
    norm: Any
    is_euclidean: bool


class Clipping:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._clips: list[_Clip] = []
        self.is_too_early = False

    def _with_gradient(self) -> set[int]:
        return {id(each) for group in self._optimizer.param_groups for each in group["params"] if each.grad is not None}

    def note(self, arguments: dict[str, Any], result: Any, loss_scale: float) -> None:
        """The gradients still have `loss_scale` in them. Clipping by value, or a second time, is just an edit."""
        weights = {id(each) for each in arguments.get("parameters", ()) if each.grad is not None}
        most = float(arguments.get("max_norm", math.inf))
        if weights.isdisjoint(self._with_gradient()) or most == math.inf:
            return
        if most < LEAST_SCALED_LIMIT * loss_scale and loss_scale > 1:
            self.is_too_early = True
        elif loss_scale > 1:
            return
        if not any(weights & earlier.weights for earlier in self._clips):
            norm = arguments.get("total_norm", result)
            self._clips.append(_Clip(weights, most, norm, arguments.get("norm_type", 2) == 2))

    @property
    def norm(self) -> Any:
        first: Any = self._clips[0].norm if self._clips else None
        return first.full_tensor() if is_distributed(first) else first

    @property
    def most(self) -> float:
        return max((each.most for each in self._clips), default=0.0)

    @property
    def eps(self) -> float:
        return max(
            (torch.finfo(each.norm.dtype).eps for each in self._clips if torch.is_tensor(each.norm)), default=0.0
        )

    def factors(self) -> dict[int, float] | None:
        """None where they follow from `most` and the norm of the optimizer's gradient."""
        clips = self._clips
        if not clips or (len(clips) == 1 and clips[0].is_euclidean and clips[0].weights == self._with_gradient()):
            return None
        norms = [
            float(each.norm.full_tensor() if is_distributed(each.norm) else torch.as_tensor(each.norm))
            for each in clips
        ]
        return {key: min(1.0, clip.most / (norm + TINY)) for clip, norm in zip(clips, norms) for key in clip.weights}

    def forget(self) -> None:
        self._clips, self.is_too_early = [], False
