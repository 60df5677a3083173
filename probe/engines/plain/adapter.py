"""Torch alone as a library of engines. It has no object that marks a training, so only `start` makes one."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any, Callable

from zeromatrix.protocol.jobs import NO_BACKEND, ModuleJob, ScriptJob

from ... import device
from ...base.patching import Patches
from ...base.split import Split

if TYPE_CHECKING:
    import torch

    from ..protocol import Adapter, Engine, Listener, Overrides
    from ..weights import NamedWeights


class PlainAdapter:
    label = column = "torch"

    def __init__(self) -> None:
        self._listener: Listener | None = None

    def import_library(self) -> Any:
        return importlib.import_module("torch")

    def write_report(self) -> None:
        print(self.import_library().__config__.show())

    def device_type(self) -> str:
        return device.kind()

    def prepare(self, ranks: int, remark: Callable[[str], None]) -> None:
        """Torch needs no workaround."""

    def start_ranks(self) -> None:
        importlib.import_module("torch.distributed").init_process_group()

    def observe(self, listener: Listener, patches: Patches) -> None:
        self._listener = listener

    def keep_engines(self, is_needed: Callable[[Any], bool], patches: Patches) -> None:
        """A script has no way to destroy one."""

    def vary(self, job: ScriptJob, split: Split, patches: Patches, remark: Callable[[str], None]) -> None:
        """It has no config: the script or its framework splits the batch."""

    def steer_building(self, may_shard: Callable[[], bool], dtype: torch.dtype) -> None:
        """Nothing is sharded."""

    def weights_of(self, module: torch.nn.Module) -> NamedWeights:
        from ..weights import NamedWeights

        return NamedWeights(module)

    def start(self, job: ModuleJob, module: torch.nn.Module, overrides: Overrides | None = None) -> Engine:
        import torch

        from .engine import PlainEngine

        started = self._listener and self._listener.engine_starts(self.weights_of(module))
        module.to(device.current())
        optimizer = overrides.optimizer if overrides else torch.optim.Adam(module.parameters())
        accumulation = overrides.accumulation if overrides else job.ds_config.get("gradient_accumulation_steps", 1)
        engine = PlainEngine(module, optimizer, accumulation=accumulation)
        if started:
            started(engine)
        if job.backend != NO_BACKEND:
            engine.compile(job.backend)
        return engine


ADAPTER: Adapter = PlainAdapter()
