"""Correct training loops, each with one habit of well-known repositories. The argument names the habit.

They work on any number of ranks, and have no options for their batch size or their accumulation.
"""

import contextlib
import copy
import itertools
import math
import os
import random
import sys

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
BATCH, WIDTH, CLASSES, VOCABULARY = 4, 16, 5, 30
if WORLD > 1:
    dist.init_process_group("gloo")
torch.manual_seed(0)
X = torch.randn(512, WIDTH)
Y = (X @ torch.randn(WIDTH, CLASSES)).argmax(1)
TEXTS = [torch.randint(1, VOCABULARY, (length,)) for length in torch.randint(3, 14, (512,)).tolist()]


def mlp(inputs=WIDTH, outputs=CLASSES):
    return nn.Sequential(nn.Linear(inputs, 32), nn.GELU(), nn.Linear(32, outputs))


def wrapped(net, **options):
    return nn.parallel.DistributedDataParallel(net, **options) if WORLD > 1 else net


def started(net=None, rate=1e-2, **options):
    net = net or mlp()
    return net, wrapped(net, **options), torch.optim.AdamW(net.parameters(), rate)


def batches(data=None, size=BATCH, **options):
    data = data or TensorDataset(X, Y)
    sampler = DistributedSampler(data, WORLD, RANK)
    loader = DataLoader(data, size, sampler=sampler, **options)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        yield from loader


def summed(value):
    total = torch.as_tensor(value).clone()
    if WORLD > 1:
        dist.all_reduce(total)
    return total


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def padded(texts):
    return nn.utils.rnn.pad_sequence(texts, batch_first=True)


def language_model():
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), nn.Tanh(), nn.Linear(WIDTH, VOCABULARY))


def token_loss(model, tokens):
    logits = model(tokens[:, :-1])
    return functional.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], ignore_index=0, reduction="sum")


def scales_gradients_by_tokens():
    """torchtune"""
    net, model, optimizer = started(language_model())
    tokens = 0
    for number, batch in enumerate(batches(TEXTS, collate_fn=padded), 1):
        token_loss(model, batch).backward()
        tokens += (batch[:, 1:] > 0).sum()
        if number % 2 == 0:
            factor, tokens = WORLD / summed(tokens), 0
            for weight in net.parameters():
                weight.grad *= factor
            nn.utils.clip_grad_norm_(net.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()


def reduces_by_hand():
    """torch's tutorial on distributed applications"""
    net = mlp()
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.5)
    for x, y in batches():
        optimizer.zero_grad()
        functional.cross_entropy(net(x), y).backward()
        for weight in net.parameters():
            weight.grad.data = summed(weight.grad.data) / WORLD
        optimizer.step()


def sharpness_aware():
    """davda54/sam"""
    net, model, optimizer = started()
    for x, y in batches():
        functional.cross_entropy(model(x), y).backward()
        with torch.no_grad():
            norm = torch.stack([weight.grad.norm() for weight in net.parameters()]).norm()
            moves = [0.05 * weight.grad / norm for weight in net.parameters()]
            torch._foreach_add_(list(net.parameters()), moves)
        optimizer.zero_grad()
        functional.cross_entropy(model(x), y).backward()
        with torch.no_grad():
            torch._foreach_sub_(list(net.parameters()), moves)
        optimizer.step()
        optimizer.zero_grad()


def freezes_last_layer_at_first():
    """DINO"""
    net, model, optimizer = started()
    for number, (x, y) in enumerate(batches()):
        optimizer.zero_grad()
        functional.cross_entropy(model(x), y).backward()
        for weight in net.parameters():
            weight.grad.data.mul_((0.3 / (weight.grad.norm() + 1e-6)).clamp(max=1))
        for weight in net[2].parameters() if number < 3 else ():
            weight.grad = None
        optimizer.step()


def mixup():
    """facebookresearch/mixup-cifar10"""
    _, model, optimizer = started()
    for x, y in batches():
        share, order = np.random.beta(1, 1), torch.randperm(len(x))
        logits = model(share * x + (1 - share) * x[order])
        losses = functional.cross_entropy(logits, y), functional.cross_entropy(logits, y[order])
        step(optimizer, share * losses[0] + (1 - share) * losses[1])


class Contrastive(nn.Module):
    def __init__(self):
        super().__init__()
        self.queries = mlp(outputs=8)
        self.keys = copy.deepcopy(self.queries).requires_grad_(False)

    def forward(self, one, other):
        with torch.no_grad():
            for key, query in zip(self.keys.parameters(), self.queries.parameters(), strict=True):
                key.data = 0.9 * key.data + 0.1 * query.data
            keys = functional.normalize(self.keys(other))
        return functional.cross_entropy(functional.normalize(self.queries(one)) @ keys.T / 0.2, torch.arange(len(one)))


def momentum_encoder():
    """MoCo v3"""
    _, model, optimizer = started(Contrastive())
    for x, _ in batches():
        step(optimizer, model(x + 0.1 * torch.randn_like(x), x + 0.1 * torch.randn_like(x)))


def two_views_as_negatives():
    """SimCLR"""
    _, model, optimizer = started(mlp(outputs=8))
    for x, _ in batches():
        views = functional.normalize(model(torch.cat([x, x.tanh()])))
        scores = (views @ views.T / 0.2).fill_diagonal_(-1e4)
        step(optimizer, functional.cross_entropy(scores, torch.arange(len(views)).roll(len(x))))


def adversarial():
    """DCGAN of pytorch/examples"""
    (_, generator, of_generator), (_, critic, of_critic) = started(mlp(4, WIDTH)), started(mlp(outputs=1))
    for x, _ in batches():
        critic.zero_grad()
        functional.softplus(-critic(x)).mean().backward()
        fake = generator(torch.randn(len(x), 4))
        functional.softplus(critic(fake.detach())).mean().backward()
        of_critic.step()
        generator.zero_grad()
        functional.softplus(-critic(fake)).mean().backward()
        of_generator.step()


def warms_kernels_up():
    """modded-nanogpt"""
    net, model, optimizer = started()
    first = copy.deepcopy((net.state_dict(), optimizer.state_dict()))
    for _ in range(10):
        step(optimizer, model(torch.randn(BATCH, WIDTH)).square().mean())
    net.load_state_dict(first[0])
    optimizer.load_state_dict(first[1])
    for x, y in batches():
        step(optimizer, functional.cross_entropy(model(x), y))


def skips_a_spike():
    """OLMo"""
    _, model, optimizer = started()
    for number, (x, y) in enumerate(batches(), 1):
        (functional.cross_entropy(model(x), y) / 2).backward()
        if number % 2 == 0:
            if number != 6:
                optimizer.step()
            optimizer.zero_grad()


def syncs_only_at_the_end():
    """Llama's recipes"""
    _, model, optimizer = started()
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * len(X) // (BATCH * WORLD * 4))
    for number, (x, y) in enumerate(batches(), 1):
        if number % 4:
            with getattr(model, "no_sync", contextlib.nullcontext)():
                (functional.cross_entropy(model(x), y) / 4).backward()
        else:
            (functional.cross_entropy(model(x), y) / 4).backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()


def scales_its_rate():
    """MAE"""
    _, model, optimizer = started()
    for number, (x, _) in enumerate(batches()):
        optimizer.param_groups[0]["lr"] = 1e-1 * BATCH * WORLD / 256 * (1 + math.cos(number / 100))
        hidden = torch.rand(x.shape).argsort(1) < 8
        errors = (model(x * ~hidden) - x[:, :CLASSES]).square()
        step(optimizer, errors.mean())


def divides_by_its_batch_size():
    """The VAE of pytorch/examples"""
    _, model, optimizer = started(mlp(outputs=2 * WIDTH))
    for x, _ in batches():
        mean, spread = model(x).chunk(2, 1)
        sample = torch.distributions.Normal(mean, spread.exp()).rsample()
        step(optimizer, ((sample - x).square().sum() + mean.square().sum()) / BATCH)


class Stream(IterableDataset):
    def __iter__(self):
        shuffler = random.Random(RANK)
        while True:
            at = shuffler.randrange(len(X))
            yield {"x": X[at], "y": Y[at]}


def streams_from_each_rank():
    """WebDataset's resampled shards"""
    _, model, optimizer = started()
    for batch in itertools.islice(DataLoader(Stream(), BATCH), 40):
        step(optimizer, functional.cross_entropy(model(batch["x"]), batch["y"]))


def draws_its_own_batches():
    """llama2.c"""
    _, model, optimizer = started(language_model())
    text = torch.cat(TEXTS)
    torch.manual_seed(1337 + RANK)
    for _ in range(30):
        for _ in range(2):
            rows = torch.stack([text[at : at + 9] for at in torch.randint(len(text) - 9, (BATCH,))])
            logits = model(rows[:, :-1])
            (functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten()) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()


def splits_a_large_batch():
    """Composer"""
    _, model, optimizer = started(language_model())
    for batch in batches(TEXTS, 4 * BATCH, collate_fn=padded):
        tokens = summed((batch[:, 1:] > 0).sum()) / WORLD
        for part in batch.chunk(4):
            (token_loss(model, part) / tokens).backward()
        optimizer.step()
        optimizer.zero_grad()


class Augmented(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return (x.flip(0) if random.random() < 0.5 else x) * np.random.uniform(0.9, 1.1) + 0.1 * torch.randn(WIDTH), y


def augments_in_workers():
    """torchvision's references, with their stochastic depth and clamped weights"""
    net, model, optimizer = started(nn.Sequential(mlp(outputs=WIDTH), nn.Dropout(0.2), mlp()))
    for x, y in batches(Augmented(X, Y), num_workers=1):
        step(optimizer, functional.cross_entropy(model(x), y, label_smoothing=0.1))
        with torch.no_grad():
            net[0][0].weight.clamp_(-0.2, 0.2)


def perturbs_its_inputs():
    """PGD training, as in MadryLab's robustness"""
    net, model, optimizer = started()
    for x, y in batches():
        moved = (x + torch.empty_like(x).uniform_(-0.1, 0.1)).requires_grad_()
        (direction,) = torch.autograd.grad(functional.cross_entropy(net(moved), y), moved)
        step(optimizer, functional.cross_entropy(model((moved + 0.05 * direction.sign()).detach()), y))


def in_half_precision():
    """torch's recipe for automatic mixed precision"""
    net, model, optimizer = started()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19)
    for number, (x, y) in enumerate(batches(), 1):
        with torch.autocast("cpu", torch.float16):
            loss = functional.cross_entropy(model(x), y) / 2
        scaler.scale(loss).backward()
        if number % 2 == 0:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_value_(net.parameters(), 0.05)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()


def keeps_outputs_for_the_epoch():
    """Lightning's `training_step_outputs`"""
    _, model, optimizer = started()
    sampler = DistributedSampler(X, WORLD, RANK)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        outputs = []
        for x, y in DataLoader(TensorDataset(X, Y), BATCH, sampler=sampler):
            logits = model(x)
            step(optimizer, functional.cross_entropy(logits, y))
            outputs.append(logits.detach().repeat(1, 10_000))
        print(torch.cat(outputs).mean())


if __name__ == "__main__":
    globals()[sys.argv[1]]()
