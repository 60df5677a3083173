"""Trains a small language model for ever, split by a pipeline with a tied layer, a Megatron-style mpu, or both."""

import argparse
import itertools
import types

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from torch import nn
from torch.nn import functional

parser = argparse.ArgumentParser()
parser.add_argument("config")
parser.add_argument("--stages", type=int, default=0, help="of the pipeline; none without it")
parser.add_argument("--tensor", type=int, default=1)
parser.add_argument("--marks", default="tensor_model_parallel,partition_dim,partition_stride")
parser.add_argument("--fault", choices=["unreduced", "untied", "scaled", "drift", "unsaved"])
options = parser.parse_args()
VOCABULARY, WIDTH = 64, 48

deepspeed.init_distributed()
rank, world = dist.get_rank(), dist.get_world_size()
parts = min(options.tensor, world)
is_at_fault = rank == world - 1
torch.manual_seed(0)


def own_group(lists):
    groups = [dist.new_group(ranks) for ranks in lists]
    return next(group for group, ranks in zip(groups, lists, strict=True) if rank in ranks)


tensor_group = own_group([list(range(first, first + parts)) for first in range(0, world, parts)])


class Reduce(torch.autograd.Function):
    """Adds up over the tensor ranks, either the values or their gradient."""

    @staticmethod
    def forward(context, values, forward):
        context.forward = forward
        return summed(values) if forward else values.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient if context.forward else summed(gradient), None


def summed(values):
    values = values.clone()
    dist.all_reduce(values, group=tensor_group)
    return values


def part_of(rows, columns, dimension, stride=1):
    blocks = (torch.randn(rows, columns) / columns**0.5).chunk(stride * parts, dimension)
    weight = nn.Parameter(torch.cat(blocks[rank % parts :: parts], dimension))
    marks = {"tensor_model_parallel": True, "partition_dim": dimension, "partition_stride": stride}
    vars(weight).update({name: value for name, value in marks.items() if name in options.marks})
    return weight


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.gate_and_up, self.down = part_of(4 * WIDTH, WIDTH, 0, stride=2), part_of(WIDTH, 2 * WIDTH, 1)

    def forward(self, x):
        gate, up = functional.linear(Reduce.apply(self.norm(x), False), self.gate_and_up).chunk(2, -1)
        return x + Reduce.apply(functional.linear(functional.silu(gate) * up, self.down), True)


def loss_of(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1).float() / 8, labels.flatten())


if options.stages:
    head = TiedLayerSpec("tokens", nn.Embedding, VOCABULARY, WIDTH, forward_fn=lambda own, x: x @ own.weight.T)
    layers = [TiedLayerSpec("tokens", nn.Embedding, VOCABULARY, WIDTH), LayerSpec(Block), LayerSpec(Block), head]
    stages = min(options.stages, world)
    topology = PipeModelDataParallelTopology(stages, parts, world // stages // parts)
    model, mpu = PipelineModule(layers, topology=topology, loss_fn=loss_of, partition_method="uniform"), None
    data_rank, data_ranks = model.mpu().get_data_parallel_rank(), model.mpu().get_data_parallel_world_size()
else:
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), Block(), Block(), nn.Linear(WIDTH, VOCABULARY))
    data_group = own_group([list(range(first, world, parts)) for first in range(parts)])
    data_rank, data_ranks, mpu = rank // parts, world // parts, types.SimpleNamespace()
    for kind, group in (("model", tensor_group), ("data", data_group)):
        for name, value in (("group", group), ("rank", group.rank()), ("world_size", group.size())):
            setattr(mpu, f"get_{kind}_parallel_{name}", lambda value=value: value)

block = next(each for each in model.modules() if isinstance(each, Block))
if options.fault == "scaled" and is_at_fault:
    block.down.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", weight.grad * 1.1))
if options.fault == "unsaved" and is_at_fault:
    block._register_state_dict_hook(lambda _, state, prefix, __: state.update({f"{prefix}down": 0 * block.down.data}))
groups = [{"params": [each for each in model.parameters() if each.dim() == size]} for size in (2, 1)]
optimizer = torch.optim.AdamW([groups[0], {**groups[1], "weight_decay": 0}], lr=1e-2, weight_decay=0.1)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step / 10))
engine = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=options.config, mpu=mpu)[
    0
]
if options.fault == "unreduced":
    engine.allreduce_gradients = lambda *_, **__: None
if options.fault == "untied":
    model.get_tied_weights_and_groups = list


def batches():
    size = engine.train_micro_batch_size_per_gpu()
    for first in itertools.count(data_rank * size, data_ranks * size):
        seeds = [torch.Generator().manual_seed(first + at) for at in range(size)]
        tokens = torch.stack([torch.randint(1, VOCABULARY, (9,), generator=seed) for seed in seeds])
        yield tokens[:, :-1], tokens[:, 1:]


data = batches()
while True:
    if options.stages:
        engine.train_batch(data)
    else:
        inputs, labels = next(data)
        engine.backward(loss_of(engine(inputs), labels))
        engine.step()
    if options.fault == "drift" and is_at_fault:
        next(model.parameters()).data.add_(1e-4)
