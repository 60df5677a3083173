"""What the probe knows of each library that a workload may use. Nothing here imports one before the workload does."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Callable, NamedTuple

from zeromatrix.protocol.jobs import ScriptJob

from ..base.reporter import Reporter
from ..base.split import Split
from ..engines.deepspeed import guards as deepspeed_guards
from ..network import clients
from ..network.gate import Gate
from ..sandbox.guards import Guards
from . import (
    accelerate,
    datasets,
    downloads,
    fabric,
    hub,
    late_variables,
    lightning,
    model_index,
    torchtitan,
    trackers,
    trainer,
)

if TYPE_CHECKING:
    from ..ending.ending import Ending
    from ..handover.restart import Restart
    from ..trace.recorder import Recorder


class Framework(NamedTuple):
    # Keeps it from publishing, and from the user's real work.
    guard: Callable[[Guards], None]
    # Ends a script that would train through it without DeepSpeed, in a cell of ZeRO.
    require_engine: Callable[[Guards], None] | None = None
    # Lifts what it refuses on a CPU, which is no fault of the stack on the user's real device.
    lift_cpu_refusals: Callable[[Reporter], None] | None = None
    # Saves and resumes for a restart, or tells when the script has saved.
    follow_restart: Callable[[Restart], None] | None = None
    # Gives it the job's stage and split before it builds the model.
    vary: Callable[[ScriptJob, Split, Recorder, Reporter], None] | None = None
    # Says how to end its loop by its own flag.
    follow_ending: Callable[[Ending], None] | None = None


FRAMEWORKS = {
    "DeepSpeed": Framework(deepspeed_guards.guard),
    "Trainer": Framework(
        trainer.guard,
        trainer.require_engine,
        trainer.lift_cpu_refusals,
        trainer.follow_restart,
        trainer.vary,
        trainer.follow_ending,
    ),
    "accelerate": Framework(
        accelerate.guard, accelerate.require_engine, accelerate.lift_cpu_refusals, vary=accelerate.vary
    ),
    "Lightning": Framework(
        lightning.guard,
        lightning.require_engine,
        lightning.lift_cpu_refusals,
        lightning.follow_restart,
        lightning.vary,
        lightning.follow_ending,
    ),
    "Fabric": Framework(lambda guards: None, lift_cpu_refusals=fabric.lift_cpu_refusals, vary=fabric.vary),
    "torchtitan": Framework(lambda guards: None, vary=torchtitan.vary),
    "datasets": Framework(datasets.guard),
    "downloads": Framework(downloads.guard),
    "the hub": Framework(hub.guard),
    "trackers": Framework(trackers.guard),
}


def guard(guards: Guards) -> None:
    gate = Gate(guards, check_write=functools.partial(hub.stop_other_requests, guards))
    clients.guard(guards, gate)
    for framework in FRAMEWORKS.values():
        framework.guard(guards)


def prepare_for_script(guards: Guards, reporter: Reporter, job: ScriptJob) -> None:
    model_index.keep(guards)
    late_variables.follow()
    for framework in FRAMEWORKS.values():
        if framework.require_engine and job.uses_deepspeed:
            framework.require_engine(guards)
        if framework.lift_cpu_refusals and job.accelerator.device_type == "cpu":
            framework.lift_cpu_refusals(reporter)


def follow_restart(restart: Restart) -> None:
    for framework in FRAMEWORKS.values():
        if framework.follow_restart:
            framework.follow_restart(restart)


def follow_ending(ending: Ending) -> None:
    for framework in FRAMEWORKS.values():
        if framework.follow_ending:
            framework.follow_ending(ending)


def vary(job: ScriptJob, split: Split, recorder: Recorder, reporter: Reporter) -> None:
    for framework in FRAMEWORKS.values():
        if framework.vary:
            framework.vary(job, split, recorder, reporter)
