"""accelerate: its trackers, its choice of an engine, and its ranks on a CPU."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any
from unittest.mock import MagicMock

from zeromatrix.protocol.changes import stage_of, with_stage
from zeromatrix.protocol.jobs import ScriptJob
from zeromatrix.protocol.stages import DDP

from ..base.patching import when_imported, wrap
from ..base.reporter import Reporter
from ..base.split import Split
from ..sandbox.guards import Guards
from ..stack.placement import start_distributed

if TYPE_CHECKING:
    from ..trace.recorder import Recorder

NO_ENGINE = (
    "the script trains with accelerate but without DeepSpeed, so it has no ZeRO stage; give `accelerate launch` a "
    "DeepSpeed config, or name one as `ds_config` in matrix.yaml, or run it at the stage `ddp`"
)
# As `accelerate launch --use_fsdp --fsdp_version 2` sets them.
FSDP2_VARIABLES = {
    "FSDP_VERSION": "2",
    "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP",
    "FSDP_STATE_DICT_TYPE": "SHARDED_STATE_DICT",
    "FSDP_RESHARD_AFTER_FORWARD": "true",
}


def guard(guards: Guards) -> None:
    def accelerator(module: Any) -> None:
        guards.change(module.Accelerator, "__init__", log_with=lambda _: None)
        # A script may call any method of the tracker that it has asked for.
        wrap(module.Accelerator, "get_tracker", lambda *args, **kwargs: MagicMock())

    guards.on_import("accelerate.accelerator", accelerator)


def require_engine(guards: Guards) -> None:
    def backward(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not guards.training:
            guards.stop(NO_ENGINE, other_stage=DDP)
        return original(*args, **kwargs)

    when_imported("accelerate.accelerator", lambda module: wrap(module.Accelerator, "backward", backward))


def lift_cpu_refusals(reporter: Reporter) -> None:
    def state_module(module: Any) -> None:
        def starting(original: Any, state: Any, *args: Any, **kwargs: Any) -> None:
            original(state, *args, **kwargs)
            ranks = int(os.environ.get("WORLD_SIZE", "1"))
            if ranks > 1 and getattr(state, "num_processes", ranks) == 1:
                start_distributed()
                state.backend, state.distributed_type = "gloo", module.DistributedType.MULTI_CPU
                state.num_processes = ranks
                state.process_index, state.local_process_index = reporter.rank, int(os.environ["LOCAL_RANK"])
                reporter.remark(f"accelerate, which picks no backend on a CPU, was told of the {ranks} ranks")

        def choosing(original: Any, state: Any, *args: Any, **kwargs: Any) -> None:
            original(state, *args, **kwargs)
            if (plugin := kwargs.get("fsdp_plugin")) and state.distributed_type in ("MULTI_CPU", "NO"):
                start_distributed()
                state.fsdp_plugin, state.backend = plugin, "gloo"
                state.distributed_type = module.PartialState().distributed_type = module.DistributedType.FSDP
                if state.mixed_precision != "no":
                    plugin.set_mixed_precision(state.mixed_precision)
                reporter.remark("accelerate, which turns FSDP into DDP on a CPU, was told to keep it")

        wrap(module.PartialState, "__init__", starting)
        wrap(module.AcceleratorState, "__init__", choosing)

    def mixing_precision(start: Any, accelerator: Any, /, *args: Any, **kwargs: Any) -> None:
        start(accelerator, *args, **kwargs)
        is_deepspeeds = accelerator.distributed_type == "DEEPSPEED"
        if accelerator.mixed_precision == "fp16" and not (accelerator.native_amp or is_deepspeeds):
            options = accelerator.scaler_handler.to_kwargs() if accelerator.scaler_handler else {}
            accelerator.native_amp, accelerator.scaler = True, sys.modules["torch"].amp.GradScaler("cpu", **options)
            reporter.remark("accelerate, which ignores fp16 on a CPU, was given autocast and a loss scaler")

    when_imported("accelerate.state", state_module)
    when_imported("accelerate.accelerator", lambda module: wrap(module.Accelerator, "__init__", mixing_precision))


def vary(job: ScriptJob, split: Split, recorder: Recorder, reporter: Reporter) -> None:
    """Trainer reads its config through the same class, and asks it whether to build the model in shards."""

    def reading(read: Any, holder: Any) -> None:
        config = holder.config
        config.update(split.of_frameworks_config(config))
        if job.sets_stage and isinstance(job.stage, int) and stage_of(config) != job.stage:
            reporter.remark(f"the script's ZeRO stage of {stage_of(config)} was set to {job.stage}")
            config.update(with_stage(config, job.stage))
        read(holder)

    def without_other_engines(start: Any, /, *args: Any, **kwargs: Any) -> None:
        others = ["deepspeed_plugin", "deepspeed_plugins"]
        if job.stage == DDP:
            others.append("fsdp_plugin")
        _choose_engine(job)  # a plugin turns its own engine on as it is made
        start(*args, **{name: value for name, value in kwargs.items() if name not in others})

    if job.sets_stage and not job.uses_deepspeed:
        _choose_engine(job)
        when_imported(
            "accelerate.accelerator", lambda module: wrap(module.Accelerator, "__init__", without_other_engines)
        )
    when_imported(
        "accelerate.utils.deepspeed", lambda module: wrap(module.HfDeepSpeedConfig, "set_stage_and_offload", reading)
    )


def _choose_engine(job: ScriptJob) -> None:
    os.environ.update(ACCELERATE_USE_DEEPSPEED="false", ACCELERATE_USE_FSDP=str(job.stage != DDP).lower())
    for name, value in FSDP2_VARIABLES.items() if job.stage != DDP else ():
        os.environ.setdefault(name, value)
