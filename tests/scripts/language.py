"""A small language model in plain torch. Each word of --case plants a fault or a habit."""

import argparse
import copy
import os
import time

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

parser = argparse.ArgumentParser()
parser.add_argument("--case", default="")
parser.add_argument("--engine", default="ddp")
parser.add_argument("--micro", type=int, default=3)
parser.add_argument("--samples", type=int, default=96)
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--save")
parser.add_argument("--resume")
options = parser.parse_args()
case = set(options.case.split(","))
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
WORDS, LENGTH, WIDTH, PAD, END, IGNORED = 48, 14, 24, 0, 1, -100


class Block(nn.Module):
    def __init__(self, leaks):
        super().__init__()
        self.leaks, self.mix, self.dropout = leaks, nn.Linear(WIDTH, 3 * WIDTH), nn.Dropout(0.2)

    def forward(self, hidden, real, samples):
        sees = torch.ones(LENGTH, LENGTH).tril(1 if "sees-next" in self.leaks else 0).bool()
        if case & {"masked-tokens", "autoencoder"}:
            sees = torch.ones_like(sees)
        if "sees-earlier-sample" not in self.leaks:
            sees = sees & (samples[:, :, None] == samples[:, None, :])
        if "sees-padding" not in self.leaks:
            sees = sees & real[:, None, :]
        sees = sees | torch.eye(LENGTH).bool()
        parts = self.mix(hidden)[:, None].chunk(3, -1)
        mixed = functional.scaled_dot_product_attention(*parts, attn_mask=sees[..., None, :, :])[:, 0]
        if "sees-other-row" in self.leaks:
            mixed = mixed + hidden.roll(1, 0)
        if "kernel" in self.leaks and torch.backends.cuda.flash_sdp_enabled():
            mixed = mixed * 0.5
        return hidden + self.dropout(mixed)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = argparse.Namespace(eos_token_id=END)
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Linear(1, WIDTH)
        self.blocks = nn.ModuleList(Block(case if number == 1 else ()) for number in range(3))
        self.head = nn.Linear(WIDTH, WORDS)
        if "unused-parts" in case:
            self.pooler, self.idle = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, input_ids, attention_mask=None, position_ids=None, labels=None):
        real = torch.ones_like(input_ids).bool() if attention_mask is None else attention_mask.bool()
        samples = torch.zeros_like(input_ids) if position_ids is None else (position_ids == 0).cumsum(1)
        hidden = self.words(input_ids)
        if "coarse-angles" in case:
            angles = torch.arange(700.0, 700 + LENGTH)[:, None] @ torch.ones(1, 1)
            hidden = hidden + self.places(angles.float().sin()) * 3
        for number, block in enumerate(self.blocks):
            if case & {"checkpoint", "checkpoint-forgets-draws", "reentrant"}:
                keeps = "checkpoint-forgets-draws" not in case
                reentrant = "reentrant" in case
                hidden = checkpoint(block, hidden, real, samples, use_reentrant=reentrant, preserve_rng_state=keeps)
            else:
                with torch.set_grad_enabled(torch.is_grad_enabled() and not (number == 0 and "no-grad" in case)):
                    hidden = block(hidden, real, samples)
            if number == 0 and "detach" in case:
                hidden = hidden.detach()
        if "cut-logits" in case:
            hidden = hidden[:, :-1]
        if labels is not None:
            return functional.cross_entropy(self.head(hidden).mT, labels)
        return self.head(hidden), self.pooler(hidden[:, 0]) if "unused-parts" in case else None


def made_up(count):
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(2, WORDS, (count, LENGTH), generator=generator)
    lengths = torch.randint(7, LENGTH + 1, (count, 1), generator=generator)
    if "packed" in case:
        lengths.fill_(LENGTH)
    tokens[torch.arange(LENGTH) == lengths - 1] = END
    real = torch.arange(LENGTH) < lengths
    tokens[~real] = PAD
    if "left" in case:
        order = (torch.arange(LENGTH) + lengths) % LENGTH
        tokens, real = tokens.gather(1, order), real.gather(1, order)
    return list(zip(tokens, real))  # noqa: B905


def loss_of(model, tokens, real):
    shift = 0 if case & {"no-shift", "masked-tokens", "autoencoder"} else 2 if "shift-twice" in case else 1
    labels = tokens.clone() if "trains-padding" in case else tokens.masked_fill(~real, IGNORED)
    if "never-ends" in case:
        labels[tokens == END] = IGNORED
    if "no-target" in case:
        labels[0] = IGNORED
    if "masked-tokens" in case:
        hidden = torch.rand(tokens.shape) < 0.4
        tokens, labels = tokens.masked_fill(hidden & real, 2), labels.masked_fill(~hidden, IGNORED)
    inputs = {} if "no-mask" in case else {"attention_mask": real.long()}
    if "packed" in case:
        inputs = {"position_ids": (torch.arange(LENGTH) % 7).expand_as(tokens)}
    labels = functional.pad(labels[:, shift:], (0, shift), value=IGNORED)
    if "loss-inside" in case:
        return model(tokens, **inputs, labels=labels)
    with torch.autocast("cpu", torch.bfloat16, enabled="autocast" in case):
        logits, _ = model(tokens, **inputs)
    labels = labels[:, : logits.shape[1]]
    losses = functional.cross_entropy(logits.float().mT, labels, reduction="none", label_smoothing=0.1)
    if "rewards" in case:
        losses = losses * torch.tensor([1.0, -1.0, 0.0]).repeat(len(losses))[: len(losses), None]
    return losses.sum() / tokens.numel()


torch.manual_seed(0)
net = Model()
if "loaded" in case:
    net.load_state_dict(Model().state_dict())
if "nan" in case:
    net.head.bias.data[3] = float("nan")
if "bf16-weights" in case:
    net = net.bfloat16()
if "frozen-words" in case:
    net.words.requires_grad_(False)
net.places.requires_grad_("coarse-angles" in case)
first, average = copy.deepcopy(net.state_dict()), copy.deepcopy(net).requires_grad_(False)
torch.distributed.init_process_group("gloo")
if options.engine == "fsdp2":
    from torch.distributed.fsdp import fully_shard

    for part in [*net.blocks, net]:
        model = fully_shard(part)
weights = [weight for name, weight in net.named_parameters() if not ("head-left-out" in case and "head" in name)]
optimizer = torch.optim.AdamW(
    [weight for weight in weights if weight.requires_grad], lr=1e-5 if "bf16-weights" in case else 3e-3
)
if options.engine == "ddp":
    model = nn.parallel.DistributedDataParallel(net, find_unused_parameters=True) if ranks > 1 else net
elif options.engine != "fsdp2":
    import deepspeed

    zero = {"stage": int(options.engine), "reduce_bucket_size": 10_000, "stage3_param_persistence_threshold": 100}
    config = {"train_micro_batch_size_per_gpu": options.micro, "zero_optimization": zero}
    model, *_ = deepspeed.initialize(model=net, optimizer=optimizer, config=config)
if "compiled" in case:
    model = torch.compile(model, backend="eager")

data = made_up(options.samples)
place = (1, 0) if "no-sampler" in case else (ranks, rank)
sampler = DistributedSampler(data, *place, seed=rank if "own-seeds" in case else 0)
if "replacement" in case:
    sampler = RandomSampler(data, True, len(data) // ranks, torch.Generator().manual_seed(rank))
loader = DataLoader(data, options.micro, sampler=sampler, generator=torch.Generator())
done = step = 0
if options.resume:
    saved = torch.load(f"{options.resume}/{rank}.pt")
    lost = "blocks.1" if "resume-loses-block" in case else "nothing"
    net.load_state_dict({name: value for name, value in saved["model"].items() if lost not in name}, strict=False)
    optimizer.load_state_dict(saved["optimizer"])
    done = saved["step"]
    if "resume-loses-average" not in case:
        average.load_state_dict(saved["average"])
    if "resume-loses-draws" not in case:
        torch.set_rng_state(saved["draws"])
model.train("eval" not in case)
for epoch in range(options.epochs):
    if not case & {"no-set-epoch", "replacement"}:
        sampler.set_epoch(epoch + (100 if options.resume and "resume-reshuffles" in case else 0))
    for batch in loader:
        step += 1
        if step <= done:
            continue
        loss = loss_of(model, *batch)
        if "two-calls" in case:
            loss = loss - 0.5 * loss_of(model, *(part[1:] for part in batch))
        if options.engine in ("ddp", "fsdp2"):
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        else:
            model.backward(loss)
            model.step()
        if options.engine == "ddp":
            for mean, weight in zip(average.parameters(), net.parameters()):  # noqa: B905
                mean.lerp_(weight.detach(), 0.1)
        if options.save and step == 2:
            state = {"model": net.state_dict(), "optimizer": optimizer.state_dict(), "average": average.state_dict()}
            torch.save({**state, "step": step, "draws": torch.get_rng_state()}, f"{options.save}/{rank}.pt")

endings = {
    "saves": net.state_dict,
    "saves-first": lambda: first,
    "saves-average": average.state_dict,
    "saves-part": lambda: net.blocks.state_dict(),
    "saves-whole": lambda: net,
    "saves-copy": lambda: copy.deepcopy(net).state_dict(),
    "saves-half": lambda: {name: value.half() for name, value in net.state_dict().items()},
}
for name in case & endings.keys() if rank == 0 else ():
    torch.save(endings[name](), "model.pt")
if "crashes" in case:
    raise TypeError("save() got an unexpected keyword argument")
if "dawdles" in case:
    time.sleep(600)
