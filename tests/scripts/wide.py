"""A loop whose memory is mostly its weights. It ends by itself, and then prints the most that it held of its device."""

import argparse
import json
import os
from pathlib import Path

import deepspeed
import torch

parser = argparse.ArgumentParser()
parser.add_argument("config")
parser.add_argument("--width", type=int, default=16)
parser.add_argument("--before", default="", help="code that runs before the model is built")
parser.add_argument("--each-step", default="", help="code that runs between backward and step")
arguments = parser.parse_args()

exec(arguments.before)
torch.manual_seed(3 + int(os.environ.get("RANK", 0)))
model = torch.nn.Sequential(*(torch.nn.Linear(arguments.width, arguments.width) for _ in range(16)))
named = "optimizer" in json.loads(Path(arguments.config).read_text())
optimizer = None if named else torch.optim.AdamW(model.parameters(), 1e-3)
engine = deepspeed.initialize(
    model=model, optimizer=optimizer, model_parameters=model.parameters(), config=arguments.config
)[0]
dtype = next(model.parameters()).dtype
while engine.global_steps < 5:
    engine.backward(engine(torch.randn(2, arguments.width, device=engine.device, dtype=dtype)).float().square().sum())
    exec(arguments.each_step)
    engine.step()
print("peak:", deepspeed.get_accelerator().max_memory_allocated())
