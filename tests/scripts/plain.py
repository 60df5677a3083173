"""A loop in plain torch, with a DataLoader. Each word of --case plants a fault or a habit."""

import argparse
import os
import random

import torch
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--case", default="")
parser.add_argument("--micro", type=int, default=2)
parser.add_argument("--accumulation", type=int, default=2)
parser.add_argument("--samples", type=int, default=256)
parser.add_argument("--rate", type=float, default=0.002)
parser.add_argument("--dtype", default="float32")
parser.add_argument("--save")
parser.add_argument("--resume")
parser.add_argument("--before", default="")
options = parser.parse_args()
case = options.case.split(",")
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
exec(options.before)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = torch.nn.Embedding(50, 24), torch.nn.Linear(24, 50)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(24, 24) for _ in range(3))

    def forward(self, tokens):
        hidden = self.words(tokens)
        for layer in self.layers:
            # A steep activation amplifies rounding, as a pretrained model's outliers do.
            hidden = torch.sin(layer(hidden) * (5 if "noisy" in case else 1))
        return self.head(hidden)


order = list(range(options.samples))
if "unseeded" in case:
    random.shuffle(order)
if "set" in case:
    order = [int(name) for name in {str(number) for number in order}]
torch.manual_seed(0)
texts = torch.randint(1, 50, (options.samples, 12))[order]
counted = (torch.arange(12) < torch.randint(7, 13, (options.samples, 1)))[order]
net = Model()
if "cast" in case:
    net = net.to(getattr(torch, options.dtype))
torch.distributed.init_process_group("gloo")
if "fsdp" in case:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = fully_shard(net, mp_policy=MixedPrecisionPolicy(param_dtype=getattr(torch, options.dtype)))
else:
    model = torch.nn.parallel.DistributedDataParallel(net)
optimizer, done = torch.optim.AdamW(net.parameters(), lr=options.rate), 0
if options.resume:
    saved = torch.load(f"{options.resume}/saved.pt")
    net.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    done = saved["steps"]
# What is left of an epoch's samples depends on the split.
loader = DataLoader(range(options.samples), options.micro * ranks, drop_last=True)
batches = (batch for _ in range(20) for batch in loader)
for step, joined in enumerate(zip(*[batches] * options.accumulation), 1):  # noqa: B905
    samples = torch.cat(joined)
    for batch in samples[rank::ranks].split(options.micro) if step > done else ():
        with torch.autocast("cpu", getattr(torch, options.dtype), enabled="autocast" in case):
            logits = model(texts[batch])
        losses = torch.nn.functional.cross_entropy(logits.float().mT, texts[batch].roll(1, 1), reduction="none")
        among = batch if "mean-of-means" in case else samples
        share = len(among) / len(samples) * ranks
        loss = (losses * counted[batch]).sum() / counted[among].sum() * share
        if "own-gradients" in case:
            for weight, gradient in zip(net.parameters(), torch.autograd.grad(loss, [*net.parameters()]), strict=True):
                weight.grad = gradient if weight.grad is None else weight.grad + gradient
        else:
            loss.backward()
    if step > done:
        if "clip-value" in case:
            torch.nn.utils.clip_grad_value_(net.parameters(), 0.01)
        optimizer.step()
        if "no-zero-grad" not in case:
            optimizer.zero_grad()
    if options.save and step == 2 and rank == 0:
        state = {"model": net.state_dict(), "optimizer": optimizer.state_dict(), "steps": step}
        torch.save(state, f"{options.save}/saved.pt")
