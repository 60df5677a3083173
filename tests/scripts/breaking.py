"""Prints Dynamo's own counts after its fourth step. The arguments are the engine, and what is compiled."""

import os
import sys

import torch
from torch import nn
from torch._dynamo.utils import counters

engine, compiled = sys.argv[1:3]
for name, value in {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}.items():
    os.environ.setdefault(name, str(value))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.inner, self.head = nn.Embedding(30, 16), nn.Linear(16, 16), nn.Linear(16, 30)

    def forward(self, tokens):
        hidden = self.words(tokens)
        if compiled != "whole":
            torch._dynamo.graph_break()
        return self.head(self.inner(nn.functional.dropout(hidden, 0.1)).tanh())


torch.manual_seed(0)
model = net = Model()
torch.distributed.init_process_group("gloo")
if engine == "ddp":
    model = nn.parallel.DistributedDataParallel(net)
if engine == "fsdp2":
    from torch.distributed.fsdp import fully_shard

    fully_shard(net)
optimizer = torch.optim.AdamW(net.parameters())
if engine.isdigit():
    import deepspeed

    config = {"train_batch_size": 4, "zero_optimization": {"stage": int(engine), "reduce_bucket_size": 5000}}
    model = optimizer = deepspeed.initialize(model=net, optimizer=optimizer, config=config)[0]


def loss_of(tokens):
    return nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])


def train_on(tokens):
    if engine.isdigit():
        model.backward(loss_of(tokens))
    else:
        optimizer.zero_grad()
        loss_of(tokens).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
    optimizer.step()


if compiled == "model":
    net.compile(backend="eager")
if compiled in ("loss", "whole"):
    loss_of = torch.compile(loss_of, backend="eager", fullgraph=compiled == "whole")
if compiled == "step":
    train_on = torch.compile(train_on, backend="eager")
for number, tokens in enumerate(torch.utils.data.DataLoader(torch.randint(30, (20, 9)), 4), 1):
    train_on(tokens)
    if number == 4:
        print("COUNTS", sum(counters["graph_break"].values()), counters["stats"]["unique_graphs"], flush=True)
