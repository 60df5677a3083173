"""Trains a small language model for ever with torch alone: under DDP, under FSDP2, or with no wrapper."""

import argparse
import contextlib
import itertools
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser()
parser.add_argument("engine", choices=["none", "ddp", "fsdp2", "hsdp", "tensor", "uneven"])
parser.add_argument("--micro_batch", type=int, default=4)
parser.add_argument("--accumulation", type=int, default=2)
parser.add_argument("--dtype", default="float32")
parser.add_argument("--fused", action="store_true")
parser.add_argument("--compile", choices=["wrapper", "in-place", "function", "step"])
parser.add_argument("--optimizers", type=int, default=1)
parser.add_argument("--save", help="a folder that it saves into after step 3")
parser.add_argument("--resume", action="store_true")
parser.add_argument("--fault", choices=["unreduced", "scaled", "drift", "unsaved", "zeroed"])
options = parser.parse_args()
VOCABULARY, WIDTH = 63, 48

if options.engine != "none":
    dist.init_process_group("gloo")
rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
is_at_fault, dtype = rank == world - 1, getattr(torch, options.dtype)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in "ab"
        )
        self.gain = nn.Parameter(torch.full((1,), 0.1))

    def forward(self, tokens):
        x = self.tokens(tokens)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x) * self.gain


torch.manual_seed(0)
WIDTH += rank if options.engine == "uneven" else 0
model = net = Model()
is_sharded = options.engine in ("fsdp2", "hsdp")
if is_sharded:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    shape = {"fsdp2": {"shard": world}, "hsdp": {"replicate": min(2, world), "shard": max(1, world // 2)}}[
        options.engine
    ]
    mesh = dist.device_mesh.init_device_mesh("cpu", tuple(shape.values()), mesh_dim_names=tuple(shape))
    for part in (*net.blocks, net):
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
elif options.engine == "ddp":
    model = DistributedDataParallel(net)
elif options.engine == "tensor":
    from torch.distributed.tensor import Replicate, parallel

    mesh = dist.device_mesh.init_device_mesh("cpu", (world,))
    parallel.parallelize_module(net.blocks[0][1], mesh, parallel.ColwiseParallel(output_layouts=Replicate()))
if options.compile == "wrapper":
    model = torch.compile(model, backend="eager")
elif options.compile == "in-place":
    model.compile(backend="eager")

weights = list(net.parameters())
shares = [weights[first :: options.optimizers] for first in range(options.optimizers)]
optimizers = [torch.optim.AdamW(each, lr=1e-2, fused=options.fused or None) for each in shares]
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizers[0], lambda step: 1 / (1 + step / 10))
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22, backoff_factor=2.0**-4, enabled=dtype == torch.float16)
parts, done = {"model": net, "optimizer": optimizers[0], "scheduler": scheduler}, 0
if options.resume:
    saved = torch.load(os.path.join(options.save, "state.pt"))
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    done = saved["done"]


def local(tensor):
    return tensor.to_local() if is_sharded else tensor


def loss_of(tokens):
    with torch.autocast("cpu", dtype) if dtype != torch.float32 and not is_sharded else contextlib.nullcontext():
        return nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1).float(), tokens[:, 1:].flatten())


def backward(tokens):
    scaler.scale(loss_of(tokens) / options.accumulation).backward()


if options.compile == "function":
    loss_of = torch.compile(loss_of, backend="eager")
if options.compile == "step":
    backward = torch.compile(backward, backend="eager")
if options.fault == "unsaved":
    net._register_state_dict_hook(lambda _, state, *__: state.__delitem__("blocks.1.1.weight"))
if options.fault == "scaled":
    # As a fault of the engine would, it strikes before the backward pass has ended.
    def scale_a_shard():
        local(scaled.grad).mul_(1.1 if is_at_fault else 1)

    def at_the_very_end(*_):
        queue = torch.autograd.Variable._execution_engine.queue_callback
        queue(lambda: queue(scale_a_shard))

    scaled = net.blocks[1][1].weight
    net.blocks[1][1].register_full_backward_hook(at_the_very_end)
if options.fault == "unreduced" and is_sharded:
    net.blocks[0].set_requires_gradient_sync(False)

for step in itertools.count(done):
    for micro_step in range(options.accumulation):
        first = ((step * options.accumulation + micro_step) * world + rank) * options.micro_batch
        seeds = [torch.Generator().manual_seed(first + at) for at in range(options.micro_batch)]
        waits = options.engine == "ddp" and (micro_step < options.accumulation - 1 or options.fault == "unreduced")
        if options.fault == "zeroed":
            net.zero_grad()
        with model.no_sync() if waits else contextlib.nullcontext():
            backward(torch.stack([torch.randint(1, VOCABULARY, (9,), generator=seed) for seed in seeds]))
    for optimizer in optimizers:
        scaler.unscale_(optimizer)
    if options.engine != "tensor":
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    for optimizer in optimizers:
        scaler.step(optimizer)
        optimizer.zero_grad()
    scaler.update()
    scheduler.step()
    if options.fault == "drift" and is_at_fault:
        with torch.no_grad():
            local(weights[1]).add_(1e-4)
    if options.save and step == 2 and rank == 0:
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save({**state, "done": step + 1}, os.path.join(options.save, "state.pt"))
