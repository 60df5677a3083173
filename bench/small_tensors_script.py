"""Trains 1,000 small tensors, and logs each optimizer step's CPU time and the peak resident size."""

import resource
import sys
import time

import deepspeed
import torch
from torch import nn

WIDTH, LAYERS = 32, 500

config, steps = sys.argv[1], int(sys.argv[2])
vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None  # as in a cell; it takes a minute to build
torch.manual_seed(0)
model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
for layer in model:
    nn.init.orthogonal_(layer.weight)  # or the first layers' gradients vanish
engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters(), lr=1e-4), config=config)[0]
with open("steps.log", "w") as log:
    for _step in range(steps):
        start = time.process_time()
        for _micro_step in range(engine.gradient_accumulation_steps()):
            engine.backward(engine(torch.randn(8, WIDTH)).square().mean())
            engine.step()
        print(time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, sep=",", file=log)
