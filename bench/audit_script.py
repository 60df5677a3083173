"""Trains a transformer of 110 million weights, and logs each optimizer step's CPU time and the peak resident size."""

import resource
import sys
import time

import deepspeed
import torch
from torch import nn

WIDTH, LAYERS, VOCABULARY, TOKENS = 768, 12, 16_384, 128

config, steps = sys.argv[1], int(sys.argv[2])
vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None  # as in a cell; it takes a minute to build
torch.manual_seed(0)
layers = [nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, batch_first=True, norm_first=True) for _ in range(LAYERS)]
model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY))
engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters(), lr=1e-4), config=config)[0]
with open("steps.log", "w") as log:
    for _step in range(steps):
        start = time.process_time()
        for _micro_step in range(engine.gradient_accumulation_steps()):
            tokens = torch.randint(VOCABULARY, (1, TOKENS))
            engine.backward(nn.functional.cross_entropy(engine(tokens)[0].float(), tokens[0]))
            engine.step()
        print(time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, sep=",", file=log)
