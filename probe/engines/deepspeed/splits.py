"""How a DeepSpeed engine has split its model: by a pipeline, AutoTP, a Megatron-style `mpu`, or Ulysses."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from ...tensors import ranks
from ..layout import UnknownLayout, WeightSplit
from ..mesh import Mesh
from .weights import shape_of

# The names under which an `mpu` has its group of tensor parallelism, the most exact first.
TENSOR_GROUPS = ("get_tensor_model_parallel_group", "get_slice_parallel_group", "get_model_parallel_group")
# For a layer that doesn't say along which dimension its weight is split: a part of its class's name.
DIMENSIONS = {
    0: ("ColumnParallel", "VocabParallel", "LinearLayer"),
    1: ("RowParallel", "LinearAllreduce", "HiddenParallel"),
}


def mesh_of(engine: Any) -> Mesh:
    replicas = getattr(engine, "seq_data_parallel_group", None) or engine.data_parallel_group or ranks.world()
    sequence = getattr(engine, "seq_parallel_group", None) if getattr(engine, "sequence_parallel_size", 1) > 1 else None
    if engine.pipeline_parallelism:
        grid = engine.mpu
        tensor = grid.get_slice_parallel_group() if grid.get_slice_parallel_world_size() > 1 else None
        return Mesh(replicas, sequence, tensor, grid.get_pipe_parallel_group())
    getters = [getattr(engine.mpu, name, None) for name in TENSOR_GROUPS if engine.mp_world_size > 1]
    return Mesh(replicas, sequence, next((getter() for getter in getters if getter), None))


def tied_groups(module: Any) -> dict[int, ranks.Group]:
    """By the id of each weight whose gradient a pipeline's stages add up."""
    found = {}
    for tie in getattr(module, "tied_comms", {}).values():
        names = tie["weight_attr"]
        for name in [names] if isinstance(names, str) else names:
            found[id(tie["module"].get_parameter(name))] = tie["group"]
    return found


def splits_of(module: torch.nn.Module, among: ranks.Group) -> dict[int, tuple[tuple[int, ...], WeightSplit]]:
    """The whole shape and this rank's part, by the id of each weight that is split. Every rank must call it."""
    if ranks.count(among) == 1:
        return {}
    marked = {
        id(parameter): (f"{prefix}.{name}".lstrip("."), layer, parameter)
        for prefix, layer in module.named_modules()
        for name, parameter in layer.named_parameters(recurse=False)
        if getattr(parameter, "tensor_model_parallel", False) or getattr(parameter, "model_parallel", False)
    }
    shapes = ranks.gathered({name: shape_of(parameter) for name, _, parameter in marked.values()}, among)
    if any(list(each) != list(shapes[0]) for each in shapes):
        raise UnknownLayout("the ranks of tensor parallelism split different weights")
    splits = {
        key: _split(layer, parameter, [each[name] for each in shapes], among)
        for key, (name, layer, parameter) in marked.items()
    }
    indices = ranks.gathered([split.indices for _, split in splits.values()], among)
    for (key, (shape, split)), *parts in zip(splits.items(), *indices):
        if not torch.equal(torch.cat(parts).sort().values, torch.arange(shape[split.dimension], device="cpu")):
            raise UnknownLayout(f"the ranks' parts of {marked[key][0]} overlap, or don't make up the whole weight")
    return splits


def _split(
    layer: torch.nn.Module, parameter: Any, shapes: list[tuple[int, ...]], among: ranks.Group
) -> tuple[tuple[int, ...], WeightSplit]:
    stated = _dimension(layer, parameter)
    dimension, own = stated or 0, ranks.rank_in(among)
    lengths = [shape[dimension] for shape in shapes]
    whole = (*shapes[own][:dimension], sum(lengths), *shapes[own][dimension + 1 :])
    # Megatron gives each rank its share of each of `stride` equal blocks, such as the query, key and value.
    stride = getattr(parameter, "partition_stride", 1)
    blocks = torch.arange(sum(lengths), device="cpu").view(stride, -1)
    indices = blocks.split([length // stride for length in lengths], dim=1)[own].reshape(-1)
    if hasattr(layer, "_tp_partition") and stated is not None:
        asked = _asked_of_autotp(layer, whole, dimension)
        is_known = asked is not None and len(asked) == len(indices)
        return whole, WeightSplit(dimension, asked if is_known else indices, among, is_guess=not is_known)
    return whole, WeightSplit(dimension, indices, among, is_guess=stated is None)


def _dimension(layer: torch.nn.Module, parameter: Any) -> int | None:
    if len(shape_of(parameter)) == 1:
        return 0
    stated = getattr(parameter, "ds_autotp_universal_checkpoint_meta", {}).get("partition_dim")
    if stated is None and getattr(parameter, "partition_dim", -1) >= 0:
        stated = parameter.partition_dim
    names = " ".join(kind.__name__ for kind in type(layer).__mro__)
    by_name = next((number for number, words in DIMENSIONS.items() if any(word in names for word in words)), None)
    return by_name if stated is None else stated


def _asked_of_autotp(layer: Any, whole: tuple[int, ...], dimension: int) -> torch.Tensor | None:
    """Has the layer split a weight that holds its own indices, as a fused layer takes several stretches."""
    if len(whole) == 1:  # a bias goes with the rows of its weight
        whole = (*whole, *shape_of(layer.weight)[1:])
    shape = [length if at == dimension else 1 for at, length in enumerate(whole)]
    numbered = torch.arange(whole[dimension], dtype=torch.float32, device="cpu").view(shape).expand(whole).clone()
    with contextlib.suppress(Exception):  # a layer may not take any other tensor than its own
        layer._tp_partition(parts := [numbered])
        return parts[0].movedim(dimension, 0).flatten(1)[:, 0].cpu().long()
    return None
