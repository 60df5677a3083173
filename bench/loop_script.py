"""A hand-written loop that trains a small transformer for 8 optimizer steps, and ends."""

import sys

import deepspeed
import torch
from torch import nn

WIDTH, LAYERS, VOCABULARY, TOKENS, STEPS = 64, 2, 256, 32, 8

vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None  # as in a cell; it takes a minute to build
torch.manual_seed(0)
layers = [nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True) for _ in range(LAYERS)]
model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY))
engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=sys.argv[1])[0]
for _micro_step in range(STEPS * engine.gradient_accumulation_steps()):
    tokens = torch.randint(VOCABULARY, (1, TOKENS))
    engine.backward(nn.functional.cross_entropy(engine(tokens)[0].float(), tokens[0]))
    engine.step()
