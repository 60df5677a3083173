"""Finds the master weights in each of DeepSpeed's optimizer wrappers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ...tensors import ranks
from ..layout import Layout, Master, ParameterGroup, Piece, UnknownLayout, Weight
from .weights import ShardedWeight, is_expert, is_sharded, shape_of


def layout_of(engine: Any, given: list[torch.Tensor]) -> Layout:
    """`given` are the weights that the optimizer was asked to train."""
    if reason := _why_unknown(engine):
        raise UnknownLayout(reason)
    return _Finder(engine, given).layout()


class _Finder:
    def __init__(self, engine: Any, given: list[torch.Tensor]) -> None:
        self._engine, self._given = engine, set(map(id, given))
        self._weights = {id(each): self._weight(name, each) for name, each in engine.module.named_parameters()}

    def layout(self) -> Layout:
        engine = self._engine
        wrapper = engine.optimizer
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
            raise UnknownLayout(f"the probe doesn't know DeepSpeed's {name}")
        self._partitioned = "Zero" in name or name == "BF16_Optimizer"
        try:
            masters = list(read[name]())
        except (AttributeError, LookupError) as error:
            raise UnknownLayout(f"the probe doesn't know this release's {name} ({error!r})") from error
        if any(each.group.number >= len(each.group.optimizer.param_groups) for each in masters):
            raise UnknownLayout(f"this release's {name} has lost a parameter group of its optimizer")
        return Layout(list(self._weights.values()), masters, self._partitioned)

    def _weight(self, name: str, parameter: torch.nn.Parameter) -> Weight:
        engine = self._engine
        everyone = getattr(engine, "seq_data_parallel_group", None) or engine.data_parallel_group or ranks.world()
        expert_groups = getattr(engine, "expert_data_parallel_group", None) or {}
        return (ShardedWeight if is_sharded(parameter) else Weight)(
            name,
            parameter,
            shape_of(parameter),
            expert_groups.get(getattr(parameter, "group_name", None), everyone),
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
                    raise UnknownLayout(f"{weight.name} is not where the probe expects it in DeepSpeed's flat buffer")
                start, end = max(offset, first), min(offset + weight.size, first + tensor.numel())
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
            master, offset = Master(tensor, ParameterGroup(optimizer, wrapper.sub_group_to_group_id[number])), 0
            for parameter in wrapper.fp16_groups[number]:
                weight = self._optimized(parameter, master.group)
                start, shard = weight.shard()
                if shard.numel():
                    master.pieces.append(Piece(weight, start, shard.numel(), offset))
                offset += parameter.ds_tensor.numel()
            yield master


def _why_unknown(engine: Any) -> str:
    zero = engine._config.zero_config
    offloads = [getattr(part, "device", None) for part in (zero.offload_optimizer, zero.offload_param)]
    unknown = {
        "pipeline parallelism": getattr(engine, "pipeline_parallelism", False),
        "tensor parallelism": engine.mp_world_size > 1,
        "sequence parallelism": getattr(engine, "sequence_parallel_size", 1) > 1,
        "NVMe offload": "nvme" in offloads,
        "MiCS": getattr(zero, "mics_shard_size", 0) > 0,
        "ZenFlow": getattr(zero, "zenflow", None),
        "quantized weights": getattr(zero, "zero_quantized_nontrainable_weights", False),
        "DeepCompile": getattr(getattr(engine._config, "compile_config", None), "deepcompile", False),
        "experts at ZeRO-3": engine.zero_optimization_stage() == 3 and engine.has_moe_layers,
    }
    return next((f"the probe doesn't know the layout of {name}" for name, is_on in unknown.items() if is_on), "")
