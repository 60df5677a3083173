"""Trains for ever a model that is large enough for DeepSpeed to swap it to NVMe. The code in PLANT runs first."""

import os
import sys

import deepspeed
import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(1024, 1200), torch.nn.Tanh(), torch.nn.Linear(1200, 1024))
engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=sys.argv[1])[0]
exec(os.environ.get("PLANT", ""))
torch.manual_seed(1 + engine.global_rank)
while True:
    inputs = torch.randn(4, 1024).to(model[0].weight.dtype)
    engine.backward((engine(inputs) - inputs).float().square().mean())
    engine.step()
