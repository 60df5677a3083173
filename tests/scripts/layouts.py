"""Trains for ever with experts, or through `loss.backward()`."""

import os
import sys

import deepspeed
import torch
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer

config, layout = sys.argv[1:]
deepspeed.init_distributed()
torch.manual_seed(0)


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(16, 16)
        self.experts = MoE(16, torch.nn.Linear(16, 16), num_experts=2, ep_size=2, min_capacity=8)

    def forward(self, x):
        return self.experts(self.first(x))[0]


layers = [torch.nn.Linear(16, 16), torch.nn.Tanh(), torch.nn.Linear(16, 16)]
model = Experts() if layout == "experts" else torch.nn.Sequential(*layers)
groups = split_params_into_different_moe_groups_for_optimizer({"params": list(model.parameters()), "name": "all"})
engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups), config=config)[0]
torch.manual_seed(1 + int(os.environ["RANK"]))
batches = iter(lambda: torch.randn(2, 8, 16).to(next(model.parameters()).dtype).unbind(), None)
for inputs, targets in batches:
    loss = (engine(inputs) - targets).float().square().mean()
    loss.backward() if layout == "plain" else engine.backward(loss)
    engine.step()
