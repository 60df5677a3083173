"""Starts DDP or FSDP2 for a module workload, with the optimizer, the clipping and the dtype of its config."""

from __future__ import annotations

import contextlib
import importlib
import json
from collections import Counter
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from zeromatrix.protocol.changes import ACCUMULATION, MICRO_BATCH
from zeromatrix.protocol.jobs import NO_BACKEND, ModuleJob
from zeromatrix.protocol.stages import FSDP2

from ... import device
from ...base.stops import NotMeasured
from ...tensors import ranks
from ..protocol import Arithmetic, Overrides
from ..weights import DTYPES, trainable
from .engine import TorchEngine
from .optimizers import optimizer_of, scheduler_of
from .stepping import GradScaler

NEVER = 1 << 30


class ModuleEngine(TorchEngine):
    def __init__(
        self, job: ModuleJob, entry: torch.nn.Module, module: torch.nn.Module, overrides: Overrides | None
    ) -> None:
        config, weights = job.ds_config, list(trainable(module).values())
        optimizer = overrides.optimizer(weights) if overrides else optimizer_of(config["optimizer"], weights)
        super().__init__(entry, module, optimizer, [] if entry is module else [entry])
        self.native, self._compute_dtype = self._forward, DTYPES[job.dtype]
        self.scheduler = None if overrides else scheduler_of(config.get("scheduler"), optimizer)
        self._split = {MICRO_BATCH: config[MICRO_BATCH], ACCUMULATION: config[ACCUMULATION]}
        self._accumulation = overrides.accumulation if overrides else config[ACCUMULATION]
        self._most_norm = 0.0 if overrides else config.get("gradient_clipping", 0.0)
        fixed = overrides.fp16_loss_scale if overrides else config["fp16"].get("loss_scale")
        self._scaler = GradScaler(
            device=device.kind(),
            init_scale=fixed or 2.0 ** config["fp16"].get("initial_scale_power", 16),
            growth_interval=NEVER if fixed else config["fp16"].get("loss_scale_window", 1000),
            enabled=job.dtype == "fp16",
        )
        self._micro_steps = 0

    @property
    def dtype(self) -> torch.dtype:
        return self._compute_dtype

    def arithmetic(self) -> Arithmetic:
        return super().arithmetic()._replace(accumulation=self._accumulation)

    def settings(self) -> dict[str, str]:
        return super().settings() | {name: json.dumps(value) for name, value in self._split.items()}

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        casts = self.stage != FSDP2 and self.dtype != torch.float32
        with torch.autocast(device.kind(), self.dtype) if casts else contextlib.nullcontext():
            return self.entry(*args, **kwargs)

    def backward(self, loss: torch.Tensor) -> None:
        self._scaler.scale(loss.float() / self._accumulation).backward()

    def step(self) -> None:
        self._micro_steps += 1
        if self._micro_steps % self._accumulation:
            return
        if self._most_norm > 0:
            self._scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.module.parameters(), self._most_norm)
        scale = self._scaler.get_scale()
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.optimizer.zero_grad()
        if self.scheduler and self._scaler.get_scale() >= scale:  # DeepSpeed too leaves a skipped step out
            self.scheduler.step()


def start(job: ModuleJob, module: torch.nn.Module, overrides: Overrides | None) -> ModuleEngine:
    """The masters are in fp32, and start from the rounded weights, as DeepSpeed's do."""
    module.to(device.current(), DTYPES[job.dtype])
    if job.stage == FSDP2:
        for parameter in module.parameters():
            parameter.data = parameter.data.float() if parameter.is_floating_point() else parameter.data
        entry = _sharded(module, DTYPES[job.dtype])
    else:
        entry = DistributedDataParallel(module.float(), find_unused_parameters=True)
    engine = ModuleEngine(job, entry, module, overrides)
    if job.backend != NO_BACKEND:
        engine.compile(job.backend)
    return engine


def _sharded(module: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
    """Each block of a list of layers is gathered by itself, unless it shares a weight."""
    fsdp = importlib.import_module("torch.distributed.fsdp")
    if not hasattr(fsdp, "fully_shard"):
        raise NotMeasured(f"torch {torch.__version__} has no FSDP2, which came with 2.6")
    options = {
        "mesh": torch.distributed.device_mesh.init_device_mesh(device.kind(), (ranks.count(ranks.world()),)),
        "mp_policy": fsdp.MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32),
    }
    for tensor in (*module.parameters(), *module.buffers()):  # FSDP2 doesn't, where the other engines do
        torch.distributed.broadcast(tensor.data, 0)
    uses = Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))
    lists = [layer for layer in module.modules() if isinstance(layer, (torch.nn.ModuleList, torch.nn.Sequential))]
    for block in reversed([block for layers in lists for block in layers]):
        counts = {uses[id(parameter)] for parameter in block.parameters()}
        if counts == {1} and type(block).forward is not torch.nn.Module.forward:
            fsdp.fully_shard(block, **options)
    fsdp.fully_shard(module, **options)
    return module
