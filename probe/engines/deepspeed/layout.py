"""Finds the master weights in each of DeepSpeed's optimizer wrappers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ...tensors import ranks
from ..layout import Layout, Master, ParameterGroup, Piece, UnknownLayout, Weight
from ..mesh import Mesh
from .splits import splits_of, tied_groups
from .swapped import SwappedMaster
from .weights import Zero3Weight, is_expert, is_sharded, padded_size, shape_of

UNMARKED = (
    "the `mpu` has tensor parallelism, but no weight says that it is split; set `tensor_model_parallel` and "
    "`partition_dim` on those that are, as Megatron does"
)


def layout_of(engine: Any, mesh: Mesh, given: list[torch.Tensor]) -> Layout:
    """`given` are the weights that the optimizer was asked to train. If one rank doesn't know it, none does."""
    if reason := _why_unknown(engine, mesh):
        raise UnknownLayout(reason)
    if not mesh.degrees:
        return _Finder(engine, mesh, given).layout()
    try:
        layout, reason = _Finder(engine, mesh, given).layout(), ""
    except UnknownLayout as unknown:
        layout, reason = Layout([], [], mesh), str(unknown)
    reasons, splits = zip(*ranks.gathered((reason, any(each.split for each in layout.weights)), ranks.world()))
    if any(reasons) or ("tensor" in mesh.degrees and not any(splits)):
        raise UnknownLayout(next(filter(None, reasons), UNMARKED))
    return layout


class _Finder:
    def __init__(self, engine: Any, mesh: Mesh, given: list[torch.Tensor]) -> None:
        self._engine, self._mesh, self._given = engine, mesh, set(map(id, given))
        self._partitioned = "Zero" in (kind := type(engine.optimizer).__name__) or kind == "BF16_Optimizer"
        self._splits, self._tied = splits_of(engine.module, mesh.tensor), tied_groups(engine.module)
        self._weights = {id(each): self._weight(name, each) for name, each in engine.module.named_parameters()}

    def layout(self) -> Layout:
        engine = self._engine
        wrapper = engine.optimizer
        if getattr(engine, "basic_optimizer", None) is None:
            return Layout(list(self._weights.values()), [], self._mesh)
        name = "" if wrapper is engine.basic_optimizer else type(wrapper).__name__
        read = {
            "": lambda: self._unpartitioned([group["params"] for group in wrapper.param_groups], None, wrapper),
            "FP16_UnfusedOptimizer": lambda: self._unpartitioned(
                wrapper.fp16_groups, wrapper.fp32_groups, wrapper.optimizer
            ),
            "FP16_Optimizer": lambda: self._flat("fp16_groups", "fp16_groups_flat", "fp32_groups_flat"),
            "BF16_Optimizer": lambda: self._flat("bf16_groups", "bf16_groups_flat", "fp32_groups_flat_partition"),
            "DeepSpeedZeroOptimizer": lambda: self._flat(
                "bit16_groups", "bit16_groups_flat", "single_partition_of_fp32_groups"
            ),
            "DeepSpeedZeroOptimizer_Stage3": self._stage_3,
        }
        if name not in read:
            raise UnknownLayout(f"zeromatrix doesn't know DeepSpeed's {name}")
        try:
            masters = list(read[name]())
        except (AttributeError, LookupError, FileNotFoundError) as error:
            raise UnknownLayout(f"zeromatrix doesn't know this release's {name} ({error!r})") from error
        if any(each.group.number >= len(each.group.optimizer.param_groups) for each in masters):
            raise UnknownLayout(f"this release's {name} has lost a parameter group of its optimizer")
        return Layout(list(self._weights.values()), masters, self._mesh)

    def _weight(self, name: str, parameter: torch.nn.Parameter) -> Weight:
        expert_groups = getattr(self._engine, "expert_data_parallel_group", None) or {}
        replicas = expert_groups.get(getattr(parameter, "group_name", None), self._mesh.replicas)
        shape, split = self._splits.get(id(parameter), (shape_of(parameter), None))
        return (Zero3Weight if is_sharded(parameter) else Weight)(
            name,
            parameter,
            shape,
            replicas,
            split,
            mirrors=None if split else self._mesh.tensor,
            tied=self._tied.get(id(parameter)),
            partitioned_over=replicas if self._partitioned else None,
            is_second_copy=getattr(parameter, "ds_pipe_replicated", False),
            given=id(parameter) in self._given,
            is_expert=is_expert(parameter),
            preconditioner="Muon" if getattr(parameter, "use_muon", False) else "",
        )

    def _optimized(self, parameter: torch.nn.Parameter, group: ParameterGroup) -> Weight:
        if id(parameter) not in self._weights:
            self._weights[id(parameter)] = self._weight(f"parameter {len(self._weights)}, outside the model", parameter)
        self._weights[id(parameter)].group = group
        return self._weights[id(parameter)]

    def _unpartitioned(self, groups: Any, masters: Any, optimizer: Any) -> Iterator[Master]:
        for number, parameters in enumerate(groups):
            group = ParameterGroup(optimizer, number)
            for parameter, master in zip(parameters, masters[number] if masters else parameters):
                yield Master(master, group, [Piece(self._optimized(parameter, group), 0, parameter.numel(), 0)])

    def _flat(self, groups: str, flats: str, masters: str) -> Iterator[Master]:
        """The module's weights are views of one flat tensor for each group, and a master is a stretch of that."""
        wrapper = self._engine.optimizer
        for number, tensor in enumerate(getattr(wrapper, masters)):
            flat, master = getattr(wrapper, flats)[number], Master(tensor, ParameterGroup(wrapper.optimizer, number))
            first = 0
            if self._partitioned:
                replicas = wrapper.real_dp_process_group[number] or ranks.world()
                first = flat.numel() // ranks.count(replicas) * ranks.rank_in(replicas)
            for parameter in filter(torch.numel, getattr(wrapper, groups)[number]):
                weight = self._optimized(parameter, master.group)
                offset = (parameter.data_ptr() - flat.data_ptr()) // flat.element_size()
                if not 0 <= offset < flat.numel():
                    raise UnknownLayout(f"{weight.name} is not where zeromatrix expects it in DeepSpeed's flat buffer")
                start, end = max(offset, first), min(offset + weight.part_size, first + tensor.numel())
                if start < end:
                    master.pieces.append(Piece(weight, start - offset, end - start, start - first))
            yield master

    def _stage_3(self) -> Iterator[Master]:
        wrapper = self._engine.optimizer
        for number, tensor in enumerate(wrapper.fp32_partitioned_groups_flat):
            on_device = (
                wrapper.offload_optimizer and getattr(wrapper, "subgroup_to_device", {}).get(number, "cpu") != "cpu"
            )
            optimizer = wrapper.backup_optimizer if on_device else wrapper.optimizer
            group, offset = ParameterGroup(optimizer, wrapper.sub_group_to_group_id[number]), 0
            master = Master(tensor, group)
            if wrapper.swap_optimizer:
                size = wrapper.fp16_partitioned_groups_flat_numel[number]
                master = SwappedMaster(tensor, group, folder=wrapper.optimizer_swapper.swap_folder, size=size)
                if master.values.numel() != size:
                    raise LookupError("a master is neither in memory nor in its swap file")
            for parameter in wrapper.fp16_groups[number]:
                weight = self._optimized(parameter, master.group)
                start, shard = weight.shard()
                if shard.numel():
                    master.pieces.append(Piece(weight, start, shard.numel(), offset))
                offset += padded_size(parameter)
            yield master


def _why_unknown(engine: Any, mesh: Mesh) -> str:
    zero = engine._config.zero_config
    swaps_optimizer = getattr(zero.offload_optimizer, "device", None) == "nvme"
    unknown = {
        "this `mpu`, whose groups don't make up all ranks": mesh.size != ranks.count(ranks.world()),
        "DualPipe": "DualPipe" in type(engine).__name__,
        "experts in a model that is split in other ways too": engine.has_moe_layers and mesh.degrees,
        "Megatron's sequence parallelism": "tensor" in mesh.degrees
        and any(getattr(each, "sequence_parallel", False) for each in engine.module.parameters()),
        "NVMe offload with `ratio` below 1": swaps_optimizer and getattr(zero.offload_optimizer, "ratio", 1) < 1,
        "MiCS": getattr(zero, "mics_shard_size", 0) > 0,
        "ZenFlow": getattr(zero, "zenflow", None),
        "quantized weights": getattr(zero, "zero_quantized_nontrainable_weights", False),
        "DeepCompile": getattr(getattr(engine._config, "compile_config", None), "deepcompile", False),
        "experts at ZeRO-3": engine.zero_optimization_stage() == 3 and engine.has_moe_layers,
    }
    return next((f"zeromatrix can't follow the weights of {name}" for name, is_on in unknown.items() if is_on), "")
