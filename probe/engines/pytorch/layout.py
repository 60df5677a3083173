"""Where the weights lie under DDP and FSDP2. Each is its own master."""

from __future__ import annotations

import zlib
from collections.abc import Collection
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ...tensors import ranks
from ...tensors.views import is_quantized
from ..layout import Layout, Master, ParameterGroup, Piece, UnknownLayout, Weight
from ..mesh import Mesh
from .groups import all_begin_with
from .weights import FsdpWeight, fsdp_groups, is_distributed


def layout_of(module: torch.nn.Module, optimizer: Any, wrappers: list[Any], others: Collection[int]) -> Layout:
    """`others` are the ids of the weights that another optimizer trains."""
    records: dict[int, list[Any]] = {}
    for record in (record for group in fsdp_groups(module) for record in group.fsdp_params):
        # The script may have tied it since, which the record learns only at the first pass.
        present = getattr(record._module_info.module, record._module_info.param_name)
        records.setdefault(id(present if is_distributed(present) else record.sharded_param), []).append(record)
    owned = [each for group in optimizer.param_groups for each in group["params"]]
    if what := _unknown([*module.parameters(), *owned], records, [*wrappers, *module.modules()]):
        raise UnknownLayout(f"zeromatrix can't follow the weights of {what}")
    is_wrapped = records or any(isinstance(each, DistributedDataParallel) for each in (*wrappers, *module.modules()))
    shapes = [(name, tuple(each.shape)) for name, each in module.named_parameters()]
    if not (is_wrapped or all_begin_with(str(zlib.crc32(repr(shapes).encode())))):
        raise UnknownLayout(
            "zeromatrix can't follow the weights of a model that the script splits over its ranks itself"
        )

    def weight(name: str, parameter: Any) -> Weight:
        if id(parameter) not in records:
            return Weight(name, parameter, tuple(parameter.shape), ranks.world())
        shards = parameter.device_mesh.get_group(parameter.device_mesh.ndim - 1)
        return FsdpWeight(
            name,
            parameter,
            tuple(parameter.shape),
            ranks.world(),
            partitioned_over=shards,
            records=records[id(parameter)],
        )

    weights = {id(each): weight(name, each) for name, each in module.named_parameters() if id(each) not in others}
    masters = []
    for number, group in enumerate(optimizer.param_groups):
        # An optimizer may be given the integers of a quantized weight, which it can never train.
        for parameter in (one for one in group["params"] if one.requires_grad or not is_quantized(one)):
            if id(parameter) not in weights:
                weights[id(parameter)] = weight(f"parameter {len(weights)}, outside the model", parameter)
            own = weights[id(parameter)]
            own.group, own.given, (start, shard) = ParameterGroup(optimizer, number), True, own.shard()
            masters.append(Master(parameter, own.group, [Piece(own, start, shard.numel(), 0)]))
    return Layout(list(weights.values()), masters, Mesh(ranks.world()))


def _unknown(parameters: list[Any], records: dict[int, Any], modules: list[Any]) -> str:
    everyone = ranks.count(ranks.world())
    distributed = list(filter(is_distributed, parameters))
    wrappers = [each for each in modules if isinstance(each, DistributedDataParallel)]
    unknown = {
        "FSDP1; try FSDP2": any(type(each).__name__ == "FullyShardedDataParallel" for each in modules),
        "DataParallel; try DDP": any(
            isinstance(each, torch.nn.DataParallel) and each.device_ids[1:] for each in modules
        ),
        "torch's tensor parallelism": any(
            id(each) not in records or not all(outer.is_replicate() for outer in each.placements[:-1])
            for each in distributed
        ),
        "FSDP2 with shards along another dimension than the first": any(
            not each.placements[-1].is_shard(0) for each in distributed
        ),
        "a model that lies on only some of the ranks": any(each.device_mesh.size() != everyone for each in distributed)
        or any(ranks.count(each.process_group) != everyone for each in wrappers),
    }
    return next((name for name, holds in unknown.items() if holds), "")
