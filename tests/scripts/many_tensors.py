"""Trains many small tensors on the stand-in device, and prints how often each step has waited for it."""

import sys

import deepspeed
import torch

config, tensors, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(tensors // 2)))
for layer in model:
    torch.nn.init.orthogonal_(layer.weight)  # or the first layers' gradients vanish
engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters(), 1e-4), config=config)[0]
for _ in range(steps):
    before = torch.hpu.waits.value
    for _ in range(engine.gradient_accumulation_steps()):
        batch = torch.randn(8, 8, device=engine.device, dtype=model[0].weight.dtype)
        engine.backward(engine(batch).float().square().mean())
        engine.step()
    print(f"waits in this step: {torch.hpu.waits.value - before}")
