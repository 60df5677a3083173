"""Saves, loads and exports by DeepSpeed's own means."""

from __future__ import annotations

from typing import Any, Callable

from ..layout import Weight
from ..mesh import Mesh
from ..protocol import Engine, Exports
from .on_cpu import gathers_in_order
from .settings import loss_scale


class ZeroCheckpoints:
    def __init__(self, native: Any, mesh: Mesh, start_again: Callable[[], Engine]) -> None:
        self._native, self._mesh, self._start_again = native, mesh, start_again

    def why_not(self) -> str:
        writer = getattr(self._native, "checkpoint_engine", None)
        decoupled = writer is not None and getattr(writer, "is_decoupled", bool)()
        return "this config writes checkpoints in the background" if decoupled else ""

    def counters(self) -> dict[str, Any]:
        return {
            "the step count": self._native.global_steps,
            "the count of skipped steps": self._native.skipped_steps,
            "the loss scale": loss_scale(self._native),
        }

    def save(self, folder: str) -> None:
        with gathers_in_order():
            self._native.save_checkpoint(folder)

    def new_engine(self) -> Engine:
        with gathers_in_order():
            return self._start_again()

    def load(self, folder: str) -> bool:
        with gathers_in_order():
            return bool(self._native.load_checkpoint(folder)[0])

    def why_unsaved(self, weight: Weight) -> str:
        if self._native.zero_optimization_stage() == 3 and not weight.optimized and weight.parameter.requires_grad:
            return "ZeRO-3 saves a weight that the optimizer wasn't given only if its requires_grad is off"
        return ""

    def exports(self, shard_bytes: int) -> Exports | str:
        from .export import exports_of  # a release whose tool can't be imported fails only this check

        return exports_of(self._native, self._mesh, shard_bytes)
