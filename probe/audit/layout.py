"""Where an engine keeps each weight's master copy, and which ranks share the weight."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import distributed


class UnknownLayout(Exception):
    """Its message is the reason for which a check is skipped."""


@dataclass(eq=False)
class Piece:
    """The part of a weight whose master is on this rank."""

    weight: Weight
    start: int
    size: int
    start_in_master: int

    def of(self, like_master: torch.Tensor) -> torch.Tensor:
        return like_master.detach().reshape(-1).narrow(0, self.start_in_master, self.size)


@dataclass(eq=False)
class Master:
    """A tensor that the optimizer steps. Under ZeRO it holds pieces of many weights."""

    tensor: torch.Tensor
    optimizer: Any
    group: int
    pieces: list[Piece] = field(default_factory=list)

    @property
    def settings(self) -> dict[str, Any]:
        return {key: value for key, value in self.optimizer.param_groups[self.group].items() if key != "params"}

    @property
    def state(self) -> dict[str, Any]:
        return self.optimizer.state.get(self.tensor, {})


@dataclass(eq=False)
class Weight:
    name: str
    parameter: torch.nn.Parameter
    # The ranks that hold the same weight: all of them, or an expert's few.
    peers: Any
    optimized: bool = False

    @property
    def size(self) -> int:
        return getattr(self.parameter, "ds_numel", None) or self.parameter.numel()

    @property
    def is_expert(self) -> bool:
        return getattr(self.parameter, "allreduce", True) is False

    def whole(self) -> torch.Tensor | None:
        """The module's copy; ZeRO-3 keeps one only of a persistent weight."""
        return self.parameter.data if self.parameter.numel() == self.size else None

    def shard(self) -> tuple[int, torch.Tensor]:
        """What the module holds of it on this rank for certain, and where that starts."""
        shard = getattr(self.parameter, "ds_tensor", None)
        if shard is None:
            return 0, self.parameter.data
        start = distributed.get_rank(self.peers) * shard.numel()
        return start, shard.data[: max(0, self.size - start)]


class Layout:
    def __init__(self, engine: Any) -> None:
        """Raises UnknownLayout."""
        if reason := _why_unknown(engine):
            raise UnknownLayout(reason)
        self.peers = getattr(engine, "seq_data_parallel_group", None) or engine.data_parallel_group
        self._engine = engine
        self._weights = {
            id(parameter): Weight(name, parameter, self._peers(parameter))
            for name, parameter in engine.module.named_parameters()
        }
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
        # Whether each rank has its own part of the masters, and not a copy of all.
        self.partitioned = "Zero" in name or name == "BF16_Optimizer"
        try:
            self.masters = [master for master in read[name]() if master.pieces]
        except (AttributeError, LookupError) as error:
            raise UnknownLayout(f"the probe doesn't know this release's {name} ({error!r})") from error
        self.weights = list(self._weights.values())
        del self._engine

    def _peers(self, parameter: torch.nn.Parameter) -> Any:
        expert_groups = getattr(self._engine, "expert_data_parallel_group", None) or {}
        return expert_groups.get(getattr(parameter, "group_name", None), self.peers)

    def _optimized(self, parameter: torch.nn.Parameter) -> Weight:
        outside = Weight(f"parameter {len(self._weights)}, outside the model", parameter, self.peers)
        weight = self._weights.setdefault(id(parameter), outside)
        weight.optimized = True
        return weight

    def _unpartitioned(self, groups: Any, masters: Any, optimizer: Any) -> Iterator[Master]:
        for number, group in enumerate(groups):
            for parameter, master in zip(group, masters[number] if masters else group):
                yield Master(master, optimizer, number, [Piece(self._optimized(parameter), 0, parameter.numel(), 0)])

    def _flat(self, groups: str, flats: str, masters: str) -> Iterator[Master]:
        """The module's weights are views of one flat tensor for each group, and a master is a stretch of that."""
        wrapper = self._engine.optimizer
        for number, tensor in enumerate(getattr(wrapper, masters)):
            flat, master = getattr(wrapper, flats)[number], Master(tensor, wrapper.optimizer, number)
            first = 0
            if self.partitioned:
                ranks = wrapper.real_dp_process_group[number]
                first = flat.numel() // distributed.get_world_size(ranks) * distributed.get_rank(ranks)
            for parameter in filter(torch.numel, getattr(wrapper, groups)[number]):
                weight = self._optimized(parameter)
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
            master, offset = Master(tensor, optimizer, wrapper.sub_group_to_group_id[number]), 0
            for parameter in wrapper.fp16_groups[number]:
                weight = self._optimized(parameter)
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
    return next((f"the probe doesn't know the layout of {name}" for name, used in unknown.items() if used), "")


def by_peers(weights: list[Weight]) -> Iterator[tuple[Any, list[int]]]:
    """Each group of ranks with the numbers of its weights, in the same order on every rank."""
    groups: dict[int, tuple[Any, list[int]]] = {}
    for number, weight in enumerate(weights):
        groups.setdefault(id(weight.peers), (weight.peers, []))[1].append(number)
    return (group for group in groups.values() if distributed.get_world_size(group[0]) > 1)
