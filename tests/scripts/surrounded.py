"""A short training with batch norm, an average, an evaluation and a file. NEW=1 makes the change that it is given."""

import copy
import os
import sys

import torch
from torch import nn

change = sys.argv[1] if os.environ.get("NEW") else ""
torch.manual_seed(0)
features = torch.randn(100, 12)
classes = features[:, :4].argmax(1)
norm = nn.BatchNorm1d(20, momentum=0.01 if change == "momentum" else 0.1)
model = nn.Sequential(nn.Linear(12, 20), norm, nn.GELU(), nn.Linear(20, 4))
average = copy.deepcopy(model).requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
for epoch in range(3):
    generator = torch.Generator().manual_seed(0 if change == "same-order" else epoch)
    order = torch.randperm(len(features), generator=generator).split(16)
    for batch in order[:-1] if change == "drops-last" and epoch == 2 else order:
        loss = nn.functional.cross_entropy(model.train()(features[batch]), classes[batch])
        (loss * (0.5 if change == "later-steps" and epoch else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        for mean, weight in zip(average.parameters(), model.parameters()):  # noqa: B905
            mean.lerp_(weight.detach(), 0.01 if change == "decay" else 0.2)

with torch.no_grad():
    print(model.eval()(features * (2 if change == "evaluation" else 1)).argmax(1).eq(classes).float().mean())
if change != "no-file":
    torch.save((model[0] if change == "part" else model).state_dict(), "model.pt")
torch.jit.script(model).save("scripted.pt")
if change == "crash":
    raise KeyError("accuracy")
