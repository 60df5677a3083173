"""The adaptation `gloo`: a job that is meant for GPUs is spared a fault that only a CPU's backend has."""

from __future__ import annotations

from typing import Any

from zeromatrix.protocol.adaptations import GLOO, Adapted
from zeromatrix.protocol.blame import MENTIONS_CUDA
from zeromatrix.protocol.jobs import TrainingJob

from ..base.patching import when_imported, wrap_everywhere
from ..base.reporter import Reporter
from ..engines.pytorch import gloo
from . import callers

ADAPTED = Adapted("around a fault of gloo", f"{gloo.FAULT}, so FSDP2 was told to divide their sum itself")


def apply(job: TrainingJob, reporter: Reporter) -> None:
    def sharding(shard: Any, /, *args: Any, **kwargs: Any) -> Any:
        sharded = shard(*args, **kwargs)
        module = sharded[0] if isinstance(sharded, list) else sharded
        can_sum = hasattr(module, "set_force_sum_reduction_for_comms")
        if can_sum and gloo.adds_for_a_mean() and (job.adapting.device or _may_run_on_gpus(reporter)):
            module.set_force_sum_reduction_for_comms(True)
            reporter.publish(adaptations={GLOO: ADAPTED})
        return sharded

    when_imported("torch.distributed.fsdp", lambda module: wrap_everywhere(module, "fully_shard", sharding))


def _may_run_on_gpus(reporter: Reporter) -> bool:
    """A script that names gloo and no GPU really trains with the fault."""
    text = "\n".join(callers.sources(reporter.state.imports))
    return "gloo" not in text or bool(MENTIONS_CUDA.search(text))
