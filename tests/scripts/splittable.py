"""A hand-written loop whose config is a dict in code. It deals out one order of samples, however they are split."""

import argparse
import contextlib
import os

import deepspeed
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--micro", "--per_device_train_batch_size", type=int, default=2)
parser.add_argument("--accumulation", "--gradient-accumulation-steps", type=int, default=2)
parser.add_argument("--stage", type=int, default=2)
parser.add_argument("--dtype", default="float32")
parser.add_argument("--mean", default="step", help="over the tokens of a `step`, a `rank` or a `batch`")
parser.add_argument("--layer", default="Identity()", help="of torch.nn")
parser.add_argument("--sharded", action="store_true", help="build the model under zero.Init")
parser.add_argument("--compile", help="a backend, or `wrong`")
parser.add_argument("--save")
parser.add_argument("--resume")
parser.add_argument("--forgetful", action="store_true", help="start the data anew after a resume")
parser.add_argument("--before", default="", help="code that runs before the model is built")
options = parser.parse_args()
rank, ranks, dtype = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), getattr(torch, options.dtype)
config = {
    "train_micro_batch_size_per_gpu": options.micro,
    "gradient_accumulation_steps": options.accumulation,
    "zero_optimization": {"stage": options.stage, "reduce_bucket_size": 5000},
    "zero_allow_untested_optimizer": True,
    "bf16": {"enabled": dtype == torch.bfloat16},
    "fp16": {"enabled": dtype == torch.float16, "initial_scale_power": 18, "hysteresis": 1},
}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.mix = torch.nn.Embedding(50, 24), torch.nn.Linear(24, 24)
        self.layer, self.act, self.head = eval(f"torch.nn.{options.layer}"), torch.nn.GELU(), torch.nn.Linear(24, 50)

    def forward(self, tokens):
        return self.head(self.act(self.layer(self.mix(self.words(tokens)))))


def miscompiled(graph, inputs):
    for node in graph.graph.nodes:
        if "gelu" in str(node.target):
            node.target, node.kwargs = torch.nn.functional.silu, {}
    graph.recompile()
    return graph


exec(options.before)
torch.manual_seed(0)
with deepspeed.zero.Init(config_dict_or_path=config, dtype=dtype) if options.sharded else contextlib.nullcontext():
    model = Model()
engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters(), lr=2e-3), config=config)[0]
if options.compile:
    engine.compile(backend=miscompiled if options.compile == "wrong" else options.compile)
if options.resume:
    engine.load_checkpoint(options.resume)
fixed = torch.Generator().manual_seed(1)
texts = torch.randint(1, 50, (4096, 12), generator=fixed)
counted = torch.arange(12) < torch.randint(1, 13, (4096, 1), generator=fixed)
steps = torch.arange(4096).split(options.micro * options.accumulation * ranks)
for samples in steps[0 if options.forgetful else engine.global_steps :]:
    own = samples.view(options.accumulation, ranks, -1)[:, rank]
    for batch in own:
        tokens, weights = texts[batch].to(engine.device), counted[batch].to(engine.device)
        losses = torch.nn.functional.cross_entropy(engine(tokens).float().mT, tokens.roll(1, 1), reduction="none")
        among = {"step": samples, "rank": own.flatten(), "batch": batch}[options.mean]
        engine.backward((losses * weights).sum() / int(counted[among].sum()) * len(among) / len(batch))
        engine.step()
    if options.save and engine.global_steps == 2:
        engine.save_checkpoint(options.save)
