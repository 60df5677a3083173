"""A plain DeepSpeed loop that never ends by itself. Its options choose the features under test."""

import argparse
import os

import deepspeed
import torch

parser = argparse.ArgumentParser()
parser.add_argument("config")
parser.add_argument("--compile", action="store_true")
parser.add_argument("--optimizer", default="AdamW(lr=2e-3)", help="of torch.optim, or `config`")
parser.add_argument("--all-weights", action="store_true", help="give the optimizer the frozen ones too")
parser.add_argument("--plant", default="", help="code that runs once the engine has started")
parser.add_argument("--each-step", default="", help="code that runs between backward and step")
arguments = parser.parse_args()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words = torch.nn.Embedding(4000, 24)
        self.twice = torch.nn.Linear(24, 24)
        self.frozen = torch.nn.Linear(24, 24).requires_grad_(False)
        self.head = torch.nn.Linear(24, 1)
        self.register_buffer("seen", torch.zeros(1))

    def forward(self, tokens):
        hidden = torch.nn.functional.dropout(self.twice(self.words(tokens)).tanh(), 0.2)
        return self.head(self.frozen(self.twice(hidden)))


torch.manual_seed(7)
model = Model()
weights = [weight for weight in model.parameters() if weight.requires_grad or arguments.all_weights]
optimizer = None
if arguments.optimizer != "config":
    optimizer = eval(f"torch.optim.{arguments.optimizer.replace('(', '(weights, ', 1)}")
engine = deepspeed.initialize(model=model, optimizer=optimizer, model_parameters=weights, config=arguments.config)[0]
if arguments.compile:
    engine.compile(backend="aot_eager")
exec(arguments.plant)
torch.manual_seed(100 + int(os.environ["RANK"]))
while True:
    tokens = torch.randint(4000, (8,), device=engine.device)
    engine.backward((engine(tokens).float() - tokens[:, None] / 1000).square().mean())
    exec(arguments.each_step)
    engine.step()
