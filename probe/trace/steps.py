"""Sketches each weight's gradient and update at every step, with the settings under which they came."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from typing import Any

import torch

from zeromatrix.protocol.changes import NO_DROPOUT, Changes
from zeromatrix.protocol.trace import SKETCH_WIDTH, EngineHeader

from ..audit.gradients import row_norms
from ..audit.rules import decouples_decay
from ..audit.watcher import AuditedStep, Watcher
from ..engines.layout import Layout, UnknownLayout
from ..engines.protocol import Engine
from ..tensors import ranks
from ..tensors.views import SAMPLE_SIZE
from . import dropout
from .sketches import sketches
from .start import first_marks
from .tables import Table

# Keys of a parameter group that choose a kernel, count steps or belong to a scheduler.
NO_SETTINGS = ("foreach", "fused", "capturable", "differentiable", "step", "initial_lr", "max_lr", "min_lr", "moe")


class StepWatch(Watcher):
    def __init__(self, changes: Changes, *, traces_weights: bool) -> None:
        """`traces_weights` is for a run that saves or resumes: it adds the weights with which each step begins."""
        self._traces_weights = traces_weights
        self.header = EngineHeader()
        self.tables: dict[str, Table] = defaultdict(Table)
        self._changes = changes
        self._has_begun = False
        self._backward_passes = 0
        self._layout: Layout | None = None
        self._setting_numbers: dict[str, int] = {}

    def engine_started(self, engine: Engine) -> None:
        self._engine = engine

    def forward_starts(self, arguments: dict[Any, Any]) -> None:
        self._begin(with_buffers=True)

    def backward_starts(self) -> None:
        self._begin(with_buffers=False)  # a forward pass may have changed them
        self._backward_passes += 1
        if self._backward_passes == 1:
            self.header.dropout_calls = {f"{rate:g}": count for rate, count in sorted(dropout.asked.items())}

    def _begin(self, with_buffers: bool) -> None:
        """Only now has the script loaded all that it starts from."""
        if self._has_begun:
            return
        self._has_begun, module = True, self._engine.module
        self.header.module_settings = dropout.module_settings(module)
        if NO_DROPOUT in self._changes:
            dropout.without_dropout(module, everywhere=False)
            dropout.asked.clear()
        try:
            self._layout = layout = self._engine.layout()
        except UnknownLayout:
            return
        self.header.tensors, marks = first_marks(layout, module, with_buffers)
        self.header.model_parallelism = layout.mesh.degrees
        self.header.has_shards = any(one.is_sharded and ranks.count(one.partitioned_over) > 1 for one in layout.weights)
        self.header.guessed_split = next(
            (weight.name for weight in layout.weights if weight.split and weight.split.is_guess), ""
        )
        self.tables["start"].append(marks)
        self.tables["groups"].append(_whole([weight.group.number for weight in layout.optimized if weight.group]))
        # An update's sketch is of a sample, and is scaled to the size of the whole.
        self._scales = [math.sqrt(max(1, weight.size / SAMPLE_SIZE)) for weight in layout.optimized]
        self._master_eps = max((torch.finfo(master.tensor.dtype).eps for master in layout.masters), default=0.0)

    def step_ends(self, step: AuditedStep) -> None:
        self.header.micro_steps = self.header.micro_steps or self._backward_passes
        if self._layout is None or step.masters_before is None or step.masters_after is None:
            return
        header, tables, gradients = self.header, self.tables, step.gradients
        header.skipped.append(step.skipped)
        header.clipping.append(float(step.arithmetic.clipping))
        header.eps = step.arithmetic.eps
        tables["loss"].append(
            torch.tensor(math.nan if step.loss is None else step.loss, dtype=torch.float64, device="cpu")
        )
        numbers = {
            id(group): self._number_of(group) for group in {id(setting): setting for setting in step.settings}.values()
        }
        tables["settings"].append(_whole([numbers[id(setting)] for setting in step.settings]))
        unknown = torch.full((len(step.settings), SKETCH_WIDTH), math.nan, dtype=torch.float32, device="cpu")
        autograd = unknown if gradients is None else sketches(gradients.autograd_grad) * step.arithmetic.own_division
        tables["autograd_grad"].append(autograd)
        tables["optimizer_grad"].append(unknown if gradients is None else sketches(gradients.optimizer_grad))
        scales, change = unknown.new_tensor(self._scales), step.masters_after - step.masters_before
        tables["update"].append(sketches(change) * scales[:, None])
        tables["edit_factor"].append(unknown.new_tensor(step.edit.factor if step.edit else 1.0))
        if self._traces_weights:
            tables["weights"].append(sketches(step.masters_before))
        norms = [
            unknown[:, 0] if gradients is None else gradients.optimizer_norms,
            row_norms(change) * scales,
            row_norms(step.masters_after) * scales * self._master_eps,
        ]
        for name, column in zip(("gradient_norms", "update_norms", "master_roundings"), norms):
            tables[name].append(column.float())

    def _number_of(self, settings: dict[str, Any]) -> int:
        plain = {key: value for key, value in settings.items() if key not in NO_SETTINGS and _is_plain(value)}
        decoupled = decouples_decay(self._engine.optimizer, settings)
        plain.pop("decoupled_weight_decay", None)
        if decoupled is not None and settings.get("weight_decay"):
            plain["decoupled_weight_decay"] = decoupled
        text = json.dumps(plain, sort_keys=True)
        if text not in self._setting_numbers:
            self._setting_numbers[text] = len(self.header.settings)
            self.header.settings.append(json.loads(text))
        return self._setting_numbers[text]


def _is_plain(value: Any) -> bool:
    members = value if isinstance(value, (list, tuple)) else [value]
    return all(isinstance(member, (bool, int, float)) and math.isfinite(member) for member in members)


def _whole(numbers: list[int]) -> torch.Tensor:
    return torch.tensor(numbers, dtype=torch.int32, device="cpu")
