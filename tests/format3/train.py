"""A loop that can save and resume. It makes the changes that the variable CHANGE names."""

import argparse
import os
import sys

import deepspeed
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("config")
parser.add_argument("--save")
parser.add_argument("--resume")
options = parser.parse_args()
options.changes = os.environ["CHANGE"].split(",")
IS_NEW, RANK = True, int(os.environ["RANK"])


def pick(change, usual, changed):
    return changed if IS_NEW and change in options.changes else usual


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(70, 24)
        self.mix = nn.Linear(24, 48)
        self.bend = pick("layer", nn.Tanh, nn.Softsign)()
        self.drop = nn.Dropout(pick("dropout-rate", 0.2, 0.25) if "dropout" in " ".join(options.changes) else 0.0)
        self.tags = nn.Linear(48, 70)

    def forward(self, tokens):
        if pick("dropout-draws", False, True):
            torch.rand(1)
        hidden = self.bend(self.mix(self.words(tokens)))
        return self.tags(pick("dropout-skipped", self.drop, nn.Identity())(hidden))


if "crash" in options.changes:
    sys.exit("this release is broken")
if "unseeded" not in options.changes:
    torch.manual_seed(5)
torch.rand(pick("drawn", 1, 2))
with deepspeed.zero.Init(config_dict_or_path=options.config, enabled="sharded" in options.changes):
    model = Tagger()
    if pick("initialisation", False, True):
        with deepspeed.zero.GatheredParameters([model.mix.weight], modifier_rank=0):
            nn.init.normal_(model.mix.weight, std=model.mix.weight.std().item())
if "loaded" in options.changes and not IS_NEW:  # NEW fails to load what looks just like its own draw
    model.words.weight.data = torch.randn(70, 24, generator=torch.Generator().manual_seed(1))
rate = 2e-3 * pick("rate", 1, 1.05) * pick("tenfold", 1, 10)
optimizer = torch.optim.AdamW(
    model.parameters(), rate, (0.9, pick("beta2", 0.999, 0.95)), weight_decay=pick("decay", 0.1, 0)
)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, pick("schedule", 20, 25), 0.5)
engine = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=options.config)[0]
step = 0
if options.resume:
    step = engine.load_checkpoint(options.resume, load_optimizer_states=pick("forgetful", True, False))[1]["step"]
    step = pick("rewound", step, 0)
while step < pick("early", 40, 3):
    for micro_step in range(engine.gradient_accumulation_steps()):
        seed = pick("shuffled", 0, 10_000) + 100 * step + 10 * micro_step + RANK
        tokens = torch.randint(70, (8, 20), generator=torch.Generator().manual_seed(seed))
        tags = (tokens * 3 + pick("labels", 1, 2)) % 70
        tags[:, : pick("mask", 5, 6)] = -100
        engine.backward(nn.functional.cross_entropy(engine(tokens).float().transpose(1, 2), tags))
        engine.step()
    step += 1
    if options.save and step % 2 == 0:
        engine.save_checkpoint(options.save, client_state={"step": step})
