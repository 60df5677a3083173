"""Tells a script that throws its gradients away on purpose from one that loses a part of its accumulation."""

from __future__ import annotations

from enum import Enum, auto

from ..engines.protocol import Engine

WEIGHTS_WATCHED = 8


class Purpose(Enum):
    # A trial pass, a step that is skipped, or what reaches one network of a GAN from the other's loss.
    UNWANTED = auto()
    # The script has moved its weights by them, as sharpness-aware minimization does.
    USED = auto()


class Zeroing:
    def __init__(self, engine: Engine) -> None:
        self._watched = [weight for group in engine.optimizer.param_groups for weight in group["params"]]
        self._versions: list[int] = []
        # The backward passes of this step, those of them that still count, and the most that a step has had.
        self._passes = self._counting = self._most = 0
        self._purpose: Purpose | None = None

    def _present_versions(self) -> list[int]:
        return [weight._version for weight in self._watched[:WEIGHTS_WATCHED]]

    def pass_ended(self) -> None:
        self._passes, self._counting = self._passes + 1, self._counting + 1
        self._versions = self._present_versions()

    def zeroed(self, *, is_one_of_several: bool) -> None:
        if not self._counting:
            return
        if self._versions != self._present_versions():
            self._purpose = Purpose.USED
        elif is_one_of_several or self._counting >= self._most:
            self._purpose = Purpose.UNWANTED

    def take(self) -> Purpose | None:
        """Asked as a backward pass starts. Where the step comes first, the script has wiped its gradients."""
        purpose, self._purpose = self._purpose, None
        if purpose:
            self._counting = 0
        if purpose and self._most:
            self._passes = 0
        return purpose

    def step_starts(self) -> None:
        self._most = max(self._most, self._passes)
        self._passes, self._counting, self._purpose = 0, 0, None
