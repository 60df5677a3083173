"""The weights are their own masters, and a call of the optimizer's `step` is a step."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ...base.patching import Patches
from ...tensors import ranks
from ..layout import Layout, Master, ParameterGroup, Piece, Split, Weight
from ..protocol import Arithmetic, Checkpoints, Exports, StepEvents
from ..twins import scheduler_for, unused_twin
from ..weights import NamedWeights


class PlainEngine:
    stage = 0

    def __init__(
        self,
        module: torch.nn.Module,
        optimizer: Any,
        scheduler: Any = None,
        accumulation: int = 1,
        splits: Mapping[str, tuple[tuple[int, ...], Split]] | None = None,
    ) -> None:
        """`splits` has the global shape and this rank's part of each weight that is split."""
        self.native = self.module = module
        self.optimizer, self.scheduler, self.accumulation = optimizer, scheduler, accumulation
        self.splits = splits or {}
        self.weights = NamedWeights(module, bool(splits))
        self.checkpoints: Checkpoints = _Checkpoints(self)
        self.device, self.dtype = next((each.device, each.dtype) for each in module.parameters())
        self._layout = self._read_layout()
        self._eps = max(torch.finfo(each.parameter.dtype).eps for each in self._layout.optimized)
        self._micro_steps = 0
        self._clipping = 0.0

    def _read_layout(self) -> Layout:
        weights, masters = {}, []
        for name, parameter in self.module.named_parameters():
            shape, split = self.splits.get(name, (tuple(parameter.shape), None))
            weights[id(parameter)] = Weight(name, parameter, shape, None if self.splits else ranks.world(), split)
        for number, group in enumerate(self.optimizer.param_groups):
            for parameter in group["params"]:
                outside = f"parameter {len(weights)}, outside the model"
                weight = weights.setdefault(
                    id(parameter), Weight(outside, parameter, tuple(parameter.shape), ranks.world())
                )
                weight.group, weight.given = ParameterGroup(self.optimizer, number), True
                masters.append(Master(parameter, weight.group, [Piece(weight, 0, parameter.numel(), 0)]))
        return Layout(list(weights.values()), masters, partitioned=False)

    def layout(self) -> Layout:
        return self._layout

    def arithmetic(self) -> Arithmetic:
        return Arithmetic(self.accumulation, clipping=self._clipping, eps=self._eps)

    def settings(self) -> dict[str, str]:
        return {"the optimizer": json.dumps(type(self.optimizer).__name__)}

    def advice(self) -> list[str]:
        return []

    def read_master(self, name: str) -> torch.Tensor:
        weight = self._layout.weight_of(self.weights.tensor(name))
        return self._layout.read_master(weight) if weight and weight.optimized else self.weights.read(name)

    def write_weight(self, name: str, value: torch.Tensor) -> None:
        weight = self._layout.weight_of(self.weights.tensor(name))
        self.weights.write(name, weight.part_of(value) if weight else value)

    def tell(self, events: StepEvents, patches: Patches) -> None:
        def stepping(step: Any, /, *args: Any, **kwargs: Any) -> Any:
            events.step_starts()
            result = step(*args, **kwargs)
            events.step_ends()
            self._clipping = 0.0
            return result

        patches.wrap(self.optimizer, "step", stepping)

    def excuses_edit(self, function: str, arguments: dict[str, Any]) -> bool:
        if function != "clip_grad_norm_" or arguments.get("norm_type", 2) != 2 or self._clipping or self.splits:
            return False
        clipped = {id(each) for each in arguments["parameters"] if each.grad is not None}
        if clipped != {id(each.parameter) for each in self._layout.optimized if each.parameter.grad is not None}:
            return False
        self._clipping = float(arguments["max_norm"])
        return True

    def compile(self, backend: str) -> None:
        self.module.compile(backend=backend)

    def backward(self, loss: torch.Tensor) -> None:
        (loss / self.accumulation).backward()

    def step(self) -> None:
        self._micro_steps += 1
        if self._micro_steps % self.accumulation:
            return
        for weight in self._layout.optimized:
            if weight.parameter.grad is not None and ranks.count(weight.replicas) > 1:
                ranks.reduce(weight.parameter.grad.div_(ranks.count(weight.replicas)), weight.replicas)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.scheduler:
            self.scheduler.step()

    def destroy(self) -> None:
        self.optimizer.zero_grad()


class _Checkpoints:
    def __init__(self, engine: PlainEngine) -> None:
        self._engine = engine

    def _parts(self) -> dict[str, Any]:
        parts = {name: getattr(self._engine, name) for name in ("module", "optimizer", "scheduler")}
        return {name: part for name, part in parts.items() if part is not None}

    def _file(self, folder: str) -> Path:
        return Path(folder, f"rank{ranks.rank_in(ranks.world())}.pt")

    def why_not(self) -> str:
        return ""

    def counters(self) -> dict[str, Any]:
        return {}

    def save(self, folder: str) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        torch.save({name: part.state_dict() for name, part in self._parts().items()}, self._file(folder))

    def new_engine(self) -> PlainEngine:
        old = self._engine
        optimizer = unused_twin(old.optimizer)
        return PlainEngine(old.module, optimizer, scheduler_for(old.scheduler, optimizer), old.accumulation, old.splits)

    def load(self, folder: str) -> bool:
        if not self._file(folder).exists():
            return False
        saved = torch.load(self._file(folder), map_location="cpu", weights_only=False)
        for name, part in self._parts().items():
            part.load_state_dict(saved[name])
        return True

    def why_unsaved(self, weight: Weight) -> str:
        return ""

    def exports(self, shard_bytes: int) -> Exports | str:
        return "a plain checkpoint holds the weights as they are"
