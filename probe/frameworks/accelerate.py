"""accelerate: its trackers, its saving, its DeepSpeed config, and its ranks on a CPU."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from zeromatrix.protocol.jobs import ScriptJob
from zeromatrix.protocol.variation import stage_of, with_stage

from ..base.patching import when_imported, wrap
from ..base.reporter import Reporter
from ..base.split import Split
from ..sandbox.guards import Guards
from ..stack.placement import start_distributed

if TYPE_CHECKING:
    from ..trace.recorder import Recorder

NO_ENGINE = (
    "the script trains with accelerate but without DeepSpeed, so there is no engine to check; name a DeepSpeed config "
    "or an accelerate file as the workload's `ds_config`"
)


def guard(guards: Guards) -> None:
    def saving_state(original: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        # With automatic names it also deletes the oldest checkpoints of the project's folder.
        with guards.fitting("Accelerator.save_state"):
            project = accelerator.project_configuration
            project.project_dir = guards.redirected_if_given(project.project_dir)
        return original(accelerator, *args, **kwargs)

    def accelerator(module: Any) -> None:
        guards.change(module.Accelerator, "__init__", log_with=lambda _: None)
        if not guards.diverts:
            guards.change(module.Accelerator, "save_state", output_dir=guards.redirected_if_given)
            guards.change(module.Accelerator, "load_state", input_dir=guards.redirected_if_written)
            guards.change(module.Accelerator, "save_model", save_directory=guards.redirected)
            guards.wrap(module.Accelerator, "save_state", saving_state)

    guards.on_import("accelerate.accelerator", accelerator)


def require_engine(guards: Guards) -> None:
    def backward(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not guards.training:
            guards.stop(NO_ENGINE)
        return original(*args, **kwargs)

    when_imported("accelerate.accelerator", lambda module: wrap(module.Accelerator, "backward", backward))


def lift_cpu_refusals(reporter: Reporter) -> None:
    def state_module(module: Any) -> None:
        def starting(original: Any, state: Any, *args: Any, **kwargs: Any) -> None:
            original(state, *args, **kwargs)
            ranks = int(os.environ["WORLD_SIZE"])
            if ranks > 1 and getattr(state, "num_processes", ranks) == 1:
                start_distributed()
                state.backend, state.distributed_type = "gloo", module.DistributedType.MULTI_CPU
                state.num_processes = ranks
                state.process_index, state.local_process_index = reporter.rank, int(os.environ["LOCAL_RANK"])
                reporter.remark(f"accelerate, which picks no backend on a CPU, was told of the {ranks} ranks")

        wrap(module.PartialState, "__init__", starting)

    when_imported("accelerate.state", state_module)


def vary(job: ScriptJob, split: Split, recorder: Recorder, reporter: Reporter) -> None:
    """Trainer reads its config through the same class, and asks it whether to build the model in shards."""

    def reading(read: Any, holder: Any) -> None:
        own = holder.config
        own.update(split.of_frameworks_config(own))
        if job.sets_stage and stage_of(own) != job.stage:
            reporter.remark(f"the script's ZeRO stage of {stage_of(own)} was set to {job.stage}")
            own.update(with_stage(own, job.stage))
        read(holder)

    when_imported(
        "accelerate.utils.deepspeed", lambda module: wrap(module.HfDeepSpeedConfig, "set_stage_and_offload", reading)
    )
