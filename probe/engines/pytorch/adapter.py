"""torch as a library of engines."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any, Callable

from zeromatrix.protocol.jobs import ModuleJob, ScriptJob

from ... import device
from ...base.patching import Patches, after, when_imported
from ...base.split import Split

if TYPE_CHECKING:
    import torch

    from ..protocol import Adapter, DrivenEngine, Engine, Listener, Overrides
    from ..weights import NamedWeights
    from .finding import Finder


class TorchAdapter:
    label = column = "torch"

    def __init__(self) -> None:
        self._finder: Finder | None = None

    def import_library(self) -> Any:
        return importlib.import_module("torch")

    def write_report(self) -> None:
        print(self.import_library().__config__.show())

    def device_type(self) -> str:
        return device.kind()

    def prepare(self, ranks: int, remark: Callable[[str], None]) -> None:
        """torch needs no workaround."""

    def start_ranks(self) -> None:
        from .groups import start_ranks

        start_ranks()

    def counts_saves(self, has_saved: Callable[[], None]) -> None:
        after(self.import_library(), "save", has_saved)
        when_imported("torch.distributed.checkpoint", lambda module: after(module, "save", has_saved))

    def observe(self, listener: Listener, patches: Patches) -> None:
        from .finding import Finder

        self._finder = Finder(listener, patches)

    def keep_engines(self, is_needed: Callable[[Any], bool], patches: Patches) -> None:
        """A script has no way to destroy one."""

    def vary(self, job: ScriptJob, split: Split, patches: Patches, note: Callable[[str, str], None]) -> None:
        """It has no config: the script or its framework wraps the model and splits the batch."""
        from .stepping import pin_loss_scale

        if self._finder:
            self._finder.trials = job.adapting.trials
        if job.changes.loss_scale:
            pin_loss_scale(job.changes.loss_scale, patches)

    def steer_building(self, may_shard: Callable[[], bool], dtype: torch.dtype) -> None:
        """A model is sharded only once it is built."""

    def compute_dtypes(self, engine: Engine) -> dict[str, torch.dtype]:
        return {name: engine.dtype for name, weight in engine.module.named_parameters() if weight.is_floating_point()}

    def weights_of(self, module: torch.nn.Module) -> NamedWeights:
        from .weights import TorchWeights

        return TorchWeights(module)

    def start(self, job: ModuleJob, module: torch.nn.Module, overrides: Overrides | None = None) -> DrivenEngine:
        from .starting import start

        engine = start(job, module, overrides)
        if self._finder:
            self._finder.announce(engine)
        return engine


ADAPTER: Adapter = TorchAdapter()
