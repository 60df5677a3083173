"""The small model, its data and its loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from deepspeed.moe.layer import MoE
from torch import nn

from ..recipe import Recipe

# Odd, so that no tensor splits evenly over two ranks.
WIDTH = 15


class Mixture(nn.Module):
    """What DeepSpeed's MoE computes when each token goes to both of two experts."""

    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Linear(WIDTH, 2, bias=False)
        self.experts = nn.ModuleList([nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)])

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor]:
        shares = (x.float() @ self.gate.weight.float().T).softmax(1).to(x.dtype)
        return (shares[:, :1] * self.experts[0](x) + shares[:, 1:] * self.experts[1](x),)


class Net(nn.Module):
    def __init__(self, recipe: Recipe, plain: bool) -> None:
        super().__init__()
        self.recipe = recipe
        self.first = nn.Linear(WIDTH, WIDTH)
        self.middle = nn.Linear(WIDTH, WIDTH)
        self.last = nn.Linear(WIDTH, WIDTH)
        if recipe.model == "tied":
            self.last.weight = self.first.weight
        if recipe.model == "unused":
            self.branch = nn.Linear(WIDTH, WIDTH)
        if recipe.model == "frozen":
            self.norm = nn.LayerNorm(WIDTH)
        if recipe.model == "buffer":
            self.register_buffer("frequencies", 0.7 ** torch.arange(WIDTH, dtype=torch.float32))
        if recipe.model == "moe":
            expert = nn.Linear(WIDTH, WIDTH)
            self.moe = Mixture() if plain else MoE(WIDTH, expert, num_experts=2, ep_size=2 - recipe.ranks % 2, k=2)

    def block(self, x: torch.Tensor) -> torch.Tensor:
        recipe = self.recipe
        if recipe.model == "frozen":
            x = self.norm(x)
        y = self.middle(x)
        if recipe.model == "adapters":
            y = y + self.up(self.down(x.to(self.down.weight.dtype))).to(y.dtype)
        return y.tanh()

    def forward(self, x: torch.Tensor, number: int) -> torch.Tensor:
        recipe = self.recipe
        x = self.first(x).tanh()
        if recipe.model == "adapters" and recipe.checkpointing == "reentrant":
            x = x + torch.zeros((), device=x.device, requires_grad=True)  # else no gradient enters the block
        if recipe.model == "buffer":
            x = x * (4095 * self.frequencies.float()).cos().to(x.dtype)
        for _ in range(2 if recipe.model == "reused" else 1):
            if recipe.checkpointing == "none":
                x = self.block(x)
            else:
                x = torch.utils.checkpoint.checkpoint(self.block, x, use_reentrant=recipe.checkpointing == "reentrant")
        # Left out of every other optimizer step, and of some micro-steps in the rest.
        if recipe.model == "unused" and number // recipe.accumulation % 2 == 0 and number % 4 != 2:
            x = x + self.branch(x).tanh()
        if recipe.model == "moe":
            x = x + self.moe(x)[0]
        return self.last(x)


def adapt(recipe: Recipe, model: Net) -> None:
    """Changes the built model, as peft does: outside zero.Init, and with adapters in fp32."""
    if recipe.model == "frozen":
        model.middle.requires_grad_(False)
        model.norm.requires_grad_(False)
    if recipe.model == "adapters":
        model.requires_grad_(False)
        model.down, model.up = nn.Linear(WIDTH, 3), nn.Linear(3, WIDTH)


def parameters_of(recipe: Recipe, model: Net) -> dict[str, nn.Parameter]:
    """The model's parameters, under the names that they have in plain torch."""
    named = dict(model.named_parameters())
    if recipe.driver == "pipeline":
        named = {name.removeprefix("0.net."): value for name, value in named.items()}
    if recipe.model == "moe" and isinstance(model.moe, MoE):
        local = len(model.moe.deepspeed_moe.experts.deepspeed_experts)
        first = torch.distributed.get_rank() * local % 2
        for old, new in [("gate.wg", "gate")] + [
            (f"experts.deepspeed_experts.{index}", f"experts.{first + index}") for index in range(local)
        ]:
            named = {name.replace(f"deepspeed_moe.{old}", new): value for name, value in named.items()}
    return named


def start_value(name: str, shape: torch.Size, seed: int = 0) -> torch.Tensor:
    """Exact in bf16 and fp16, so that every dtype starts from the same weights."""
    generator = torch.Generator().manual_seed(seed + sum(name.encode()))
    return torch.randint(-64, 65, shape, generator=generator) / 128


def parameter_groups(recipe: Recipe, model: Net, values: dict[str, torch.Tensor]) -> list[dict[str, Any]]:
    trained = [values[name] for name, value in parameters_of(recipe, model).items() if value.requires_grad]
    if recipe.groups:
        biases = {id(value) for name, value in values.items() if name.endswith("bias")}
        return [
            {"name": "weights", "params": [value for value in trained if id(value) not in biases]},
            {
                "name": "biases",
                "params": [value for value in trained if id(value) in biases],
                "lr": recipe.options["lr"] / 4,
                "weight_decay": 0.0,
            },
        ]
    return [{"name": "all", "params": trained}]


def loss_of(recipe: Recipe, model: Net, forward: Callable[..., torch.Tensor], number: int, rank: int) -> torch.Tensor:
    """Fresh data for each micro-step and rank."""
    data = torch.randn(2, 32, WIDTH, generator=torch.Generator().manual_seed(1000 * rank + number))
    x, target = data.to(model.device, getattr(torch, recipe.dtype))
    # The shift gives all batches a common gradient, so that its norm hardly depends on their number.
    loss = (forward(x, number).float() - target.float() - 1).square().mean()
    if recipe.bypass:
        loss = loss + model.first(x).float().square().mean()
    # Clipping bites in the heavy steps, and in the light ones a gradient of the wrong size still shows.
    return loss * (0.2, 1.0, 0.15, 1.5, 0.25)[number // recipe.accumulation]
