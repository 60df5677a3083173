"""DeepSpeed as a library of engines."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any, Callable

from zeromatrix.protocol.jobs import ModuleJob, ScriptJob

from ...base.patching import Patches, after, wrap
from ...base.split import Split
from . import on_cpu

if TYPE_CHECKING:
    import torch

    from ..protocol import Adapter, DrivenEngine, Engine, Listener, Overrides
    from ..weights import NamedWeights


class DeepSpeedAdapter:
    label, column = "DeepSpeed", "deepspeed"

    def import_library(self) -> Any:
        import deepspeed

        return deepspeed

    def write_report(self) -> None:
        importlib.import_module("deepspeed.env_report").main()

    def device_type(self) -> str:
        return self.import_library().get_accelerator()._name

    def prepare(self, ranks: int, remark: Callable[[str], None]) -> None:
        on_cpu.without_shared_memory_op()
        on_cpu.allow_fp16(remark)
        on_cpu.allow_autotp()
        on_cpu.remark_on_gathers(ranks, remark)

    def start_ranks(self) -> None:
        on_cpu.without_shared_memory_op()
        self.import_library().init_distributed()

    def counts_saves(self, has_saved: Callable[[], None]) -> None:
        after(self.import_library().DeepSpeedEngine, "save_checkpoint", has_saved)

    def observe(self, listener: Listener, patches: Patches) -> None:
        from .starting import observe

        observe(listener, patches)

    def keep_engines(self, is_needed: Callable[[Any], bool], patches: Patches) -> None:
        def destroying(destroy: Any, native: Any) -> None:
            if not is_needed(native):
                destroy(native)

        if hasattr(kind := self.import_library().DeepSpeedEngine, "destroy"):
            patches.wrap(kind, "destroy", destroying)

    def vary(self, job: ScriptJob, split: Split, patches: Patches, note: Callable[[str, str], None]) -> None:
        from .varying import vary

        vary(job, split, patches, note)

    def steer_building(self, may_shard: Callable[[], bool], dtype: torch.dtype) -> None:
        def zero_init(start: Any, context: Any, *args: Any, **kwargs: Any) -> None:
            if not may_shard():
                context.enabled = False
                return
            if not args and not {"dtype", "config", "config_dict_or_path"} & kwargs.keys():
                kwargs["dtype"] = dtype  # its own default is fp16
            start(context, *args, **kwargs)

        wrap(self.import_library().zero.Init, "__init__", zero_init)

    def compute_dtypes(self, engine: Engine) -> dict[str, torch.dtype]:
        """It doesn't cast a model that was built under `zero.Init`."""
        return {name: parameter.dtype for name, parameter in engine.module.named_parameters()}

    def weights_of(self, module: torch.nn.Module) -> NamedWeights:
        from .weights import ZeroWeights

        return ZeroWeights(module)

    def start(self, job: ModuleJob, module: torch.nn.Module, overrides: Overrides | None = None) -> DrivenEngine:
        from .starting import start

        return start(job, module, overrides)


ADAPTER: Adapter = DeepSpeedAdapter()
