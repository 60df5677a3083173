"""The training that the numerics check expects, in plain torch on one rank."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from ..base.stops import NotMeasured
from ..engines.weights import trainable
from ..trace.dropout import without_dropout
from ..trace.randomness import seed
from .workload import LoadedWorkload, moved

Weights = dict[str, torch.Tensor]

STEPS = 3
# One factor a micro-step. With them a lost or doubled gradient shows even if batch() is constant.
LOSS_FACTORS = (0.25, 0.5, 1.625, 1.0)
ACCUMULATION = len(LOSS_FACTORS)
FP16_LOSS_SCALE = 128.0
# The rate is chosen so that one step changes the gradient by GRADIENT_CHANGE. Steps are shares of the weights' norm.
TRIAL_STEP, GRADIENT_CHANGE, STEP_RANGE = 1e-3, 0.2, (1e-4, 2e-2)


@dataclass
class Plan:
    """Made by rank 0 and read by the others, so that batch() need not be repeatable."""

    start: dict[str, Any]
    batches: list[Any]
    ranks: int
    rate: float = 0.0

    def loss(
        self, workload: LoadedWorkload, model: Any, device: Any, micro_step: int, rank: int, **how: Any
    ) -> torch.Tensor:
        number = micro_step * self.ranks + rank
        seed(how.get("noise", 0) + number)
        factor = LOSS_FACTORS[micro_step % ACCUMULATION] * (1 + rank % 2 / 2)
        return workload.loss(model, self.batches[number], device, how.get("dtype")) * factor

    def model(self, workload: LoadedWorkload, dtype: torch.dtype | None = None, plain: bool = True) -> torch.nn.Module:
        model = without_dropout(workload.model(plain))
        weights = workload.adapter.weights_of(model)
        partitioned = [name for name, _ in model.named_parameters(remove_duplicate=False) if weights.is_sharded(name)]
        for name in partitioned:
            weights.write(name, self.start[name])
        model.load_state_dict(
            {name: value for name, value in self.start.items() if name not in partitioned}, strict=not partitioned
        )
        return _cast(model, workload, dtype)


def _cast(model: torch.nn.Module, workload: LoadedWorkload, dtype: torch.dtype | None = None) -> torch.nn.Module:
    """Gives each weight the dtype that it had in the measured engine, unless `dtype` asks for another."""
    weights = {name: parameter.data for name, parameter in model.named_parameters()}
    model.to(dtype or workload.dtype)
    for name, parameter in model.named_parameters() if dtype in (None, workload.dtype) else ():
        parameter.data = weights[name].to(workload.dtypes.get(name, parameter.dtype))
    return model


def make_plan(workload: LoadedWorkload, ranks: int, device: Any) -> Plan:
    start = moved(_cast(workload.model(plain=True), workload).state_dict(), "cpu")
    batches = [moved(workload.batch(1000 + number), "cpu") for number in range(STEPS * ACCUMULATION * ranks)]
    plan = Plan(start, batches, ranks)
    plan.rate = _learning_rate(_PlainTraining(plan, workload, device, workload.dtype))
    return plan


class _PlainTraining:
    """SGD on fp32 master weights. Adam would hide a gradient of the wrong size."""

    def __init__(self, plan: Plan, workload: LoadedWorkload, device: Any, dtype: torch.dtype, noise: int = 0) -> None:
        self.plan, self.workload, self.device, self.dtype, self.noise = plan, workload, device, dtype, noise
        self.model = plan.model(workload, dtype).to(device)
        self.parameters = trainable(self.model)
        self.masters = {name: value.detach().float().clone() for name, value in self.parameters.items()}

    def gradient(self, micro_steps: range) -> Weights:
        scale = FP16_LOSS_SCALE if self.dtype == torch.float16 else 1.0
        total = {name: torch.zeros_like(master) for name, master in self.masters.items()}
        for micro_step in micro_steps:
            for rank in range(self.plan.ranks):
                self.model.zero_grad()
                loss = self.plan.loss(
                    self.workload, self.model, self.device, micro_step, rank, dtype=self.dtype, noise=self.noise
                )
                (loss * (scale / len(micro_steps))).backward()
                for name, parameter in self.parameters.items():
                    if parameter.grad is not None:
                        total[name] += parameter.grad.float() / (scale * self.plan.ranks)
        return total

    def step(self, gradient: Weights, rate: float) -> None:
        for name, master in self.masters.items():
            master.add_(gradient[name], alpha=-rate)
            self.parameters[name].data.copy_(master)


def _learning_rate(training: _PlainTraining) -> float:
    """Large enough that stale weights change the gradient, small enough that rounding doesn't grow."""
    before = training.gradient(range(ACCUMULATION))
    size = norm(before)
    if not 0 < size < float("inf"):
        raise NotMeasured(f"the numerics can't be checked: in plain torch the gradient's norm is {size}")
    unit = (norm(training.masters) or 1.0) / size
    training.step(before, TRIAL_STEP * unit)
    change = distance(training.gradient(range(ACCUMULATION)), before) / size
    step = TRIAL_STEP * GRADIENT_CHANGE / change if change > 0 else TRIAL_STEP
    return min(max(step, STEP_RANGE[0]), STEP_RANGE[1]) * unit


def train(
    plan: Plan, workload: LoadedWorkload, device: Any, dtype: torch.dtype | None = None, noise: int = 0
) -> Weights:
    """The master weights after the plan's steps."""
    training = _PlainTraining(plan, workload, device, dtype or workload.dtype, noise)
    for step in range(STEPS):
        training.step(training.gradient(range(step * ACCUMULATION, (step + 1) * ACCUMULATION)), plan.rate)
    return moved(training.masters, "cpu")


def gap(left: torch.Tensor, right: torch.Tensor) -> float:
    return float((left.float() - right.float()).norm())


def distance(left: Weights, right: Weights) -> float:
    return math.hypot(*(gap(value, right[name]) for name, value in left.items()))


def norm(weights: Weights) -> float:
    return float(sum(float(value.norm()) ** 2 for value in weights.values()) ** 0.5)
