"""Lightning Fabric, under either of the package's names."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from zeromatrix.protocol.jobs import ScriptJob

from ..base.patching import when_imported, wrap
from ..base.reporter import Reporter
from ..base.split import Split
from ..stack.placement import node_count

if TYPE_CHECKING:
    from ..trace.recorder import Recorder

PACKAGES = ("lightning.fabric", "lightning_fabric")
# They would start the ranks again, which are there already.
STARTING_RANKS = ("ddp_spawn", "ddp_fork", "ddp_notebook")


def lift_cpu_refusals(reporter: Reporter) -> None:
    def starting(start: Any, fabric: Any, /, *args: Any, **kwargs: Any) -> None:
        start(fabric, *args, **{**kwargs, "accelerator": "cpu"})

    def package(module: Any) -> None:
        cpu = importlib.import_module(f"{module.__name__}.accelerators").CPUAccelerator
        importlib.import_module(f"{module.__name__}.strategies.deepspeed").CUDAAccelerator = cpu  # type: ignore[attr-defined]
        wrap(module.Fabric, "__init__", starting)

    for name in PACKAGES:
        when_imported(name, package)


def vary(job: ScriptJob, split: Split, recorder: Recorder, reporter: Reporter) -> None:
    def starting(start: Any, fabric: Any, /, *args: Any, **kwargs: Any) -> None:
        places: dict[str, Any] = {"devices": job.ranks // node_count(), "num_nodes": node_count()}
        if kwargs.get("strategy") in STARTING_RANKS:
            places["strategy"] = "ddp"
        start(fabric, *args, **{**kwargs, **places})

    for name in PACKAGES:
        when_imported(name, lambda module: wrap(module.Fabric, "__init__", starting))
