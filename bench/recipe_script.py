"""What a CI job runs under the `deepspeed` launcher: train the `mlp` workload, and print Dynamo's counter."""

import runpy
import sys

import deepspeed
import torch

*_, workload_file, stage, backend = sys.argv
workload = runpy.run_path(workload_file)
torch._dynamo.config.cache_size_limit = 100
model = workload["model"]()
config = {
    "train_micro_batch_size_per_gpu": 1,
    "bf16": {"enabled": True},
    "optimizer": {"type": "Adam", "params": {"lr": 1e-4, "torch_adam": True}},
    "zero_optimization": {"stage": int(stage)},
}
engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
engine.compile(backend=backend)
for _step in range(8):
    engine.backward(engine(*(tensor.bfloat16() for tensor in workload["batch"]())).float().square().mean())
    engine.step()
print("graph breaks:", sum(torch._dynamo.utils.counters["graph_break"].values()))
