"""How many ranks a run gets where nobody has said: two, as many faults lie between ranks."""

import os
from dataclasses import replace

from zeromatrix.base.errors import Unavailable
from zeromatrix.devices import leases
from zeromatrix.environment.variables import with_settings
from zeromatrix.experiments.spec import Side
from zeromatrix.kinds.script import ScriptTask
from zeromatrix.kinds.training import TrainingTask
from zeromatrix.matrix import ds_config

RANKS = 2


def is_stated(task: TrainingTask) -> bool:
    return task.settings.ranks is not None or task.nodes > 1


def why_not_two(task: TrainingTask) -> str:
    if not task.devices:
        if len(os.sched_getaffinity(0)) < RANKS:
            return "this machine has one core"
    else:
        try:
            leases.usable_devices(leases.Needs.of(task), with_settings(os.environ, task.env), at_least=RANKS)
        except Unavailable:
            return "this machine has fewer than two devices"
    config = ds_config.whole_numbers(task.matrix.ds_configs[task.name])
    whole, *factors = (
        value if isinstance(value := config.get(key), int) and value > 0 else None
        for key in ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    )
    least = RANKS * (factors[0] or 1) * (factors[1] or 1)
    if whole and (whole != least if all(factors) else whole % least):
        return "the config's batch sizes don't fit two ranks"
    return ""


def on_two_ranks(subject: Side) -> Side:
    task = subject.task
    may_be_launched = isinstance(task, ScriptTask) and not task.command.is_python
    stack = task.stack.variant(f"{task.stack.name}+{'launched' if may_be_launched else f'ranks-{RANKS}'}")
    return Side(subject.project, replace(task.on(stack), usual_ranks=RANKS))
