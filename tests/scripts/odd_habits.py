"""Loops that are easily mistaken for each other: some are correct, and some are not. The argument names one."""

import copy
import os
import sys

import torch
from habits import (
    BATCH,
    CLASSES,
    RANK,
    TEXTS,
    WIDTH,
    WORLD,
    X,
    Y,
    batches,
    language_model,
    mlp,
    padded,
    started,
    step,
    token_loss,
)
from torch import nn
from torch.nn import functional


def train(net=None, before_step=lambda net: None, after_step=lambda net: None, divisor=2, zeroes=True):
    net, model, optimizer = started(net)
    for number, (x, y) in enumerate(batches(), 1):
        (functional.cross_entropy(model(x), y) / divisor).backward()
        if number % 2 == 0:
            before_step(net)
            optimizer.step()
            if zeroes:
                optimizer.zero_grad()
            after_step(net)


def scale_gradients(net, factor):
    for weight in net.parameters():
        weight.grad *= factor


def races_on_several_ranks():
    """As where a layer reads a buffer that another stream is still writing. No seed repeats it."""
    net = mlp()
    chance = torch.Generator().manual_seed(int.from_bytes(os.urandom(4), "little"))
    if WORLD > 1:
        net[0].register_forward_hook(lambda _, __, out: out * (1 + 0.03 * torch.randn(out.shape, generator=chance)))
    train(net)


def finds_its_rate():
    net, model, optimizer = started()
    first = copy.deepcopy((net.state_dict(), optimizer.state_dict()))
    for power in range(12):
        optimizer.param_groups[0]["lr"] = 1e-5 * 2**power
        step(optimizer, functional.cross_entropy(model(X[:BATCH]), Y[:BATCH]))
    net.load_state_dict(first[0])
    optimizer.load_state_dict(first[1])
    for x, y in batches():
        step(optimizer, functional.cross_entropy(model(x), y))


class Averaged(nn.Module):
    def __init__(self):
        super().__init__()
        self.live = mlp()
        self.average = copy.deepcopy(self.live).requires_grad_(False)

    def forward(self, x):
        return self.live(x)

    @torch.no_grad()
    def update(self, share=0.1):
        for average, live in zip(self.average.parameters(), self.live.parameters(), strict=True):
            average.lerp_(live, share)


def averages_inside_its_model():
    train(Averaged(), after_step=lambda net: net.update(float(sys.argv[2]) if sys.argv[2:] else 0.1))


def spectral_norm():
    train(nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)), mlp()))


def deep_with_batch_norm():
    """Without its normalization, it would overflow."""
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU()) for _ in range(12)]
    for block in blocks:
        block[0].weight.data *= 1e4
    train(nn.Sequential(*blocks, mlp()))


def counts_its_operations():
    """On the meta device, as litgpt does."""

    def count(_):
        with torch.device("meta"):
            functional.cross_entropy(mlp()(torch.randn(2, WIDTH)), torch.randint(CLASSES, (2,)))
        torch.rand(1)

    train(after_step=count)


def compiles_in_one_graph():
    _, model, optimizer = started()

    @torch.compile(fullgraph=True, backend="eager")
    def loss_of(x, y):
        return functional.cross_entropy(model(x), y)

    for x, y in batches():
        step(optimizer, loss_of(x, y))


def quantized():
    import bitsandbytes
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from torchao.optim import AdamW8bit
    from torchao.quantization import to_nf4

    class Frozen(nn.Module):
        def __init__(self, weight, widen):
            super().__init__()
            self.weight, self.widen = nn.Parameter(weight, requires_grad=False), widen

        def forward(self, x):
            return x @ self.widen(self.weight).T

    net = nn.Sequential(
        nn.Linear(WIDTH, 128),
        bitsandbytes.nn.Linear4bit(128, 128, bias=False, quant_type="nf4", compute_dtype=torch.float32).to("cpu"),
        Frozen(to_nf4(torch.randn(128, 128) / 10), lambda weight: weight.get_original_weight()),
        Frozen((torch.randn(128, 128) / 10).to(torch.float8_e4m3fn), lambda weight: weight.float()),
        nn.Linear(128, 128, bias=False),
        nn.Linear(128, CLASSES),
    )
    config = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)
    convert_to_float8_training(net, config=config, module_filter_fn=lambda _, name: name == "4" and not sys.argv[2:])
    trained = [weight for weight in net.parameters() if weight.requires_grad]
    optimizer = AdamW8bit(trained) if sys.argv[2:] else torch.optim.AdamW(net.parameters())
    for x, y in batches(size=16):
        step(optimizer, functional.cross_entropy(net(x), y))


def ties_across_groups():
    """The second argument is the size of the vocabulary."""
    from torch.distributed.fsdp import fully_shard

    if WORLD == 1:
        torch.distributed.init_process_group("gloo")
    words = int(sys.argv[2])
    net = nn.Sequential(nn.Embedding(words, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, words, bias=False))
    for part in (*net, net):
        fully_shard(part)
    net[0].weight = net[2].weight
    optimizer = torch.optim.AdamW(net.parameters(), 1e-2)
    for tokens in batches(list(torch.randint(words, (512, 9)))):
        step(optimizer, functional.cross_entropy(net(tokens[:, :-1]).mT, tokens[:, 1:]))


def divides_by_all_ranks_samples():
    """As torchtitan does, it has FSDP2 add the ranks' gradients up."""
    from torch.distributed.fsdp import fully_shard

    if WORLD == 1:
        torch.distributed.init_process_group("gloo")
    net = fully_shard(mlp())
    net.set_gradient_divide_factor(1.0)
    net.set_force_sum_reduction_for_comms(True)
    optimizer = torch.optim.AdamW(net.parameters(), 1e-2)
    for x, y in batches():
        step(optimizer, functional.cross_entropy(net(x), y) / WORLD)


def wipes_before_the_step():
    train(before_step=lambda net: net.zero_grad(set_to_none=False))


def never_zeroes_and_clips():
    train(before_step=lambda net: nn.utils.clip_grad_value_(net.parameters(), 0.05), zeroes=False)


def scales_otherwise_on_each_rank():
    train(before_step=lambda net: scale_gradients(net[0], 1 - 2 * RANK))


def never_divides():
    train(divisor=1)


def keeps_outputs_for_ever():
    kept = []
    train(after_step=lambda net: kept.append(torch.zeros(1 << 18)))


def clips_scaled_gradients():
    net, model, optimizer = started()
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for x, y in batches():
        scaler.scale(functional.cross_entropy(model(x), y)).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def averages_means():
    _, model, optimizer = started(language_model())
    for number, batch in enumerate(batches(TEXTS, collate_fn=padded), 1):
        (token_loss(model, batch) / (batch[:, 1:] > 0).sum() / 2).backward()
        if number % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()


def averages_means_without_a_loader():
    _, model, optimizer = started(language_model())
    for number, batch in enumerate(padded(TEXTS)[RANK::WORLD].split(BATCH), 1):
        (functional.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:], ignore_index=0) / 2).backward()
        if number % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()


globals()[sys.argv[1]]()
