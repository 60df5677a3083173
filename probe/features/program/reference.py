"""The right answer: the same training in plain torch on one rank, with fp32 master weights."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..recipe import Recipe
from .model import Net, adapt, loss_of, parameter_groups, parameters_of, start_value


class Lion(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], **options: Any) -> None:
        super().__init__(groups, options)

    def step(self) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                direction = weight.grad.lerp(average, group["betas"][0]).sign()
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
                average.lerp_(weight.grad, 1 - group["betas"][1])


class Muon(torch.optim.AdamW):
    """Orthogonalised Nesterov momentum for matrices, and AdamW for the rest."""

    def __init__(self, groups: list[dict[str, Any]], momentum: float, **options: Any) -> None:
        super().__init__(groups, **options)
        self.momentum = momentum

    def step(self) -> None:
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.dim() == 2):
                average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                x = weight.grad.lerp(average.lerp_(weight.grad, 1 - self.momentum), self.momentum)
                x = x / (x.norm() + 1e-7)
                for _ in range(5):
                    square = x @ x.T
                    x = 3.4445 * x + (-4.775 * square + 2.0315 * square @ square) @ x
                rate = group["lr"] * max(1, weight.shape[0] / weight.shape[1]) ** 0.5
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(x, alpha=rate)
                weight.grad = None
        super().step()


def schedule(recipe: Recipe, group: dict[str, Any], step: int) -> None:
    """Sets a group's rate for a step by the scheduler's documented formula and defaults."""
    own = group.setdefault("own_lr", group["lr"])
    # DeepSpeed's warm-ups count from -1, so two steps have a rate of 0.
    if recipe.scheduler == "WarmupLR":
        group["lr"] = own * (step >= 2)
    if recipe.scheduler == "WarmupDecayLR":
        group["lr"] = 0.001 * (step >= 2) * min(1, (6 - step) / 3)
    if recipe.scheduler == "WarmupCosineLR":
        group["lr"] = own * (step >= 2) * (0.0001 + 0.9999 * (1 + math.cos(math.pi * (step - 2) / 3)) / 2)
    if recipe.scheduler == "OneCycle":
        height = 1 - abs(step - 3) / 3
        group["lr"] = 0.002 + 0.008 * height
        if recipe.rule != "Muon":
            group["betas"] = (0.9 - 0.1 * height if step else 0.8, 0.99)
    if recipe.scheduler == "LRRangeTest":
        group["lr"] = 0.001 * (1 + step / 2)
    if recipe.scheduler == "torch":
        group["lr"] = own * 2**step


def train_plainly(recipe: Recipe, device: torch.device) -> dict[str, torch.Tensor]:
    model = Net(recipe, plain=True)
    if recipe.model in ("frozen", "adapters"):
        adapt(recipe, model)
    model.to(device).device = device
    parameters = parameters_of(recipe, model)
    masters = {name: start_value(name, value.shape).to(device) for name, value in parameters.items()}
    groups = parameter_groups(recipe, model, masters)
    if recipe.rule == "Lion":
        optimizer = Lion(groups, **recipe.options)
    elif recipe.rule == "Muon":
        optimizer = Muon(groups, **recipe.options)
    else:
        optimizer = getattr(torch.optim, recipe.rule)(groups, **recipe.options)
    forward = model
    if recipe.autocast:
        forward = torch.autocast(device.type, getattr(torch, recipe.autocast))(model)
    scale = 128 if recipe.dtype == "float16" else 1
    for step in range(recipe.steps):
        for name, parameter in parameters.items():
            parameter.data = masters[name].to(getattr(torch, recipe.dtype), copy=True)
            # As in DeepSpeed, an unused parameter has a gradient of zero, and momentum still moves it.
            masters[name].grad = torch.zeros_like(masters[name])
        for number in range(step * recipe.accumulation, (step + 1) * recipe.accumulation):
            for rank in range(recipe.ranks):
                (loss_of(recipe, model, forward, number, rank) * scale).backward()
                for name, parameter in parameters.items():
                    if parameter.grad is not None:
                        masters[name].grad += parameter.grad.float() / (scale * recipe.accumulation * recipe.ranks)
                        parameter.grad = None
        if recipe.clipping:
            torch.nn.utils.clip_grad_norm_(masters.values(), recipe.clipping)
        if recipe.scheduler != "none":
            for group in optimizer.param_groups:
                schedule(recipe, group, step)
        optimizer.step()
    return {name: master.cpu() for name, master in masters.items()}
