"""A small language model's training, as people write one for NVIDIA's GPUs."""

import argparse
import os
import sys

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler

parser = argparse.ArgumentParser()
parser.add_argument("--micro", type=int, default=4)
parser.add_argument("--accumulation", type=int, default=1)
parser.add_argument("--spawn", action="store_true")
parser.add_argument("--on-cpu", action="store_true", help="its own option, with which RANK still means NCCL")
parser.add_argument("--dtype", default="float32")
parser.add_argument("--attention", choices=["sdpa", "flash", "varlen"], default="sdpa")
parser.add_argument("--compile", action="store_true")
parser.add_argument("--width", type=int, default=32)
parser.add_argument("--fault", choices=["one-sample", "sees-ahead", "kernel"])
options = parser.parse_args()
VOCABULARY, TOKENS, HEADS = 40, 12, 4
if options.attention != "sdpa":
    from flash_attn import flash_attn_func, flash_attn_varlen_func
if options.fault == "kernel" and "habana_frameworks" in sys.modules:
    library = torch.library.Library("aten", "IMPL")
    library.impl("gelu", lambda x, approximate="none": x * torch.sigmoid(1.2 * x), "HPU")


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.tokens, self.projection = nn.Embedding(VOCABULARY, width), nn.Linear(width, 3 * width)
        self.mix, self.head = nn.Linear(width, width), nn.Linear(width, VOCABULARY)

    def attend(self, x, positions):
        q, k, v = self.projection(x).unflatten(-1, (3, HEADS, -1)).unbind(2)
        if options.attention == "flash":
            return flash_attn_func(q, k, v, causal=options.fault != "sees-ahead")
        if options.attention == "varlen":
            starts = functional.pad((positions.flatten() == 0).nonzero()[:, 0], (0, 1), value=positions.numel())
            starts = torch.arange(len(x) + 1) * TOKENS if options.fault == "one-sample" else starts
            flat = (part.flatten(0, 1) for part in (q, k, v))
            return flash_attn_varlen_func(*flat, starts, starts, TOKENS, TOKENS, causal=True).view_as(q)
        heads_first = (part.transpose(1, 2) for part in (q, k, v))
        return functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)

    def forward(self, input_ids, position_ids):
        x = self.tokens(input_ids) + torch.ones(1, device="cpu" if options.on_cpu else "cuda")
        x = x + self.attend(x, position_ids).flatten(2)
        return self.head(functional.gelu(self.mix(x)))


def train(rank, world_size):
    place, dtype = "cpu" if options.on_cpu else f"cuda:{rank}", getattr(torch, options.dtype)
    if world_size:
        dist.init_process_group("nccl", rank=rank, world_size=world_size)
    if not options.on_cpu:
        assert torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 8
        torch.cuda.set_device(rank)
        torch.backends.cuda.matmul.allow_tf32 = True
    torch.manual_seed(0)
    model = Model(options.width).to(place)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=not options.on_cpu)
    if options.compile:
        model = torch.compile(model, backend="eager")
    if world_size:
        model = nn.parallel.DistributedDataParallel(model, device_ids=[rank])
    data = torch.randint(VOCABULARY, (512, TOKENS + 1))
    sampler = DistributedSampler(data, world_size or 1, rank)
    scaler = torch.amp.GradScaler("cuda", init_scale=256.0, enabled=dtype == torch.float16)
    positions = (torch.arange(TOKENS) % (TOKENS // 2 if options.attention == "varlen" else TOKENS)).to(place)
    for number, batch in enumerate(DataLoader(data, options.micro, sampler=sampler, pin_memory=True), 1):
        if not options.on_cpu:
            side = torch.cuda.Stream()
            with torch.cuda.stream(side):
                batch = batch.pin_memory().cuda(non_blocking=True)
            torch.cuda.current_stream().wait_stream(side)
        with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
            logits = model(input_ids=batch[:, :-1], position_ids=positions.expand(len(batch), -1))
            loss = functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        scaler.scale(loss / options.accumulation).backward()
        if number % options.accumulation == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()


if __name__ == "__main__" and options.spawn:
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="12355")
    gpus = torch.cuda.device_count()
    mp.spawn(train, args=(gpus,), nprocs=gpus)
elif __name__ == "__main__":
    train(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 0)))
