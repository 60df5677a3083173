"""Trains a small language model on made-up text, correctly or with one fault."""

from __future__ import annotations

import argparse
import importlib
import os
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

VOCABULARY, WIDTH, HEADS, TOKENS, PADDING = 96, 64, 4, 24, 0
FAULTS = ("mean-of-means", "sees-ahead", "shifts-twice", "keeps-gradients", "recomputes-otherwise")

parser = argparse.ArgumentParser()
parser.add_argument("--device", required=True)
parser.add_argument("--zero", type=int)
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--micro-batch", type=int, required=True)
parser.add_argument("--accumulation", type=int, required=True)
parser.add_argument("--fault", choices=FAULTS)
options = parser.parse_args()


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Dropout(0.1), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        heads = self.attention(self.norm(hidden)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=options.fault != "sees-ahead")
        hidden = hidden + attended.transpose(1, 2).flatten(2)
        keeps_draws = options.fault != "recomputes-otherwise"
        return hidden + checkpoint(self.mlp, hidden, use_reentrant=True, preserve_rng_state=keeps_draws)


def own_device() -> torch.device:
    """The axis `device` hides the accelerator from its run on the CPU."""
    module = getattr(torch, options.device)
    if options.device == "cpu" or not module.is_available():
        return torch.device("cpu")
    if options.device == "hpu":
        importlib.import_module("habana_frameworks.torch.distributed.hccl")
    module.set_device(int(os.environ["LOCAL_RANK"]))
    return torch.device(options.device, module.current_device())


def made_up_texts() -> torch.Tensor:
    lengths = torch.randint(4, TOKENS, (512, 1))
    return torch.randint(1, VOCABULARY, (512, TOKENS)).masked_fill(torch.arange(TOKENS) >= lengths, PADDING)


def loss_of(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    """The micro-batch's mean, which stays the same in every split unless it is over a number of tokens that varies."""
    shift = 2 if options.fault == "shifts-twice" else 1
    logits, targets = model(tokens)[:, :-shift].float(), tokens[:, shift:]
    total = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=PADDING, reduction="sum")
    return total / ((targets != PADDING).sum() if options.fault == "mean-of-means" else targets.numel())


def under_deepspeed(model: nn.Module, optimizer: Any) -> Any:
    config = {
        "train_micro_batch_size_per_gpu": options.micro_batch,
        "gradient_accumulation_steps": options.accumulation,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": options.bf16},
        "zero_optimization": {
            "stage": options.zero,
            "reduce_bucket_size": 1e4,
            "stage3_param_persistence_threshold": 0,
        },
    }
    return importlib.import_module("deepspeed").initialize(model=model, optimizer=optimizer, config=config)[0]


def main() -> None:
    device = own_device()
    torch.manual_seed(0)
    texts = made_up_texts()
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), Block(), Block(), nn.Linear(WIDTH, VOCABULARY)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    if options.zero is None:
        torch.distributed.init_process_group({"cpu": "gloo", "hpu": "hccl"}.get(device.type))
        engine = nn.parallel.DistributedDataParallel(model)
    else:
        engine = under_deepspeed(model, optimizer)
    loader = DataLoader(texts, options.micro_batch, sampler=DistributedSampler(texts, shuffle=False))
    for number, tokens in enumerate(loader, 1):
        with torch.autocast(device.type, torch.bfloat16, enabled=options.bf16 and options.zero is None):
            loss = loss_of(engine, tokens.to(device))
        if options.zero is not None:
            engine.backward(loss)
            engine.step()
            continue
        (loss / options.accumulation).backward()
        if number % options.accumulation == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            if options.fault != "keeps-gradients":
                optimizer.zero_grad()


main()
