"""Ends a script that trains with another library of engines than its cell's, and says which cell would fit."""

from __future__ import annotations

import inspect
from typing import Any, NoReturn

from torch.optim.optimizer import register_optimizer_step_post_hook

from zeromatrix.protocol.jobs import ScriptJob
from zeromatrix.protocol.stages import DDP, STAGES, USUAL_STAGE, Stage, label

from ..base.patching import Patches, when_imported
from ..engines.deepspeed import on_cpu
from ..sandbox.guards import Guards

# A script may fit something small with a plain optimizer before its real training.
MOST_UNSEEN_STEPS = 100
WITHOUT_DEEPSPEED = "to check it as it is, run it at the stage `ddp` or `fsdp2`"
NO_TRAINING = "it calls no torch.nn.Module whose weights a torch optimizer has"


def stage_advice(own: Stage) -> str:
    return f"pass it {{stage}}, or ask for its own with --stage {own}, or `stages: [{own}]` in matrix.yaml"


def stop_at_other_engines(job: ScriptJob, guards: Guards, patches: Patches) -> None:
    unseen = 0

    def stepped(*_: Any) -> None:
        nonlocal unseen
        unseen += not guards.training
        if unseen == MOST_UNSEEN_STEPS and job.uses_deepspeed:
            guards.stop(f"the script trains without DeepSpeed; {WITHOUT_DEEPSPEED}", other_stage=DDP)
        if unseen == MOST_UNSEEN_STEPS:
            guards.stop(f"the script steps an optimizer, but {NO_TRAINING}, so there is nothing to check")

    def starting(start: Any, /, *args: Any, **kwargs: Any) -> NoReturn:
        config = inspect.signature(start).bind_partial(*args, **kwargs).arguments.get("config_class")
        own = getattr(config, "zero_optimization_stage", None)
        stage = int(own) if own in STAGES else USUAL_STAGE
        guards.stop(
            f"the script starts DeepSpeed itself, so it can't run under {label(job.stage)}; {stage_advice(stage)}",
            other_stage=stage,
        )

    def on_deepspeed(package: Any) -> None:
        on_cpu.without_shared_memory_op()  # the script may start its ranks through it first
        patches.wrap(package.DeepSpeedEngine, "__init__", starting)

    if not ((job.uses_deepspeed and job.sets_stage) or job.adapting.trials):
        patches.on_undo(register_optimizer_step_post_hook(stepped).remove)
    if not job.uses_deepspeed:
        when_imported("deepspeed", on_deepspeed)
