"""What each Python that a workload starts does first: it takes on the guards, and looks out for the ranks' start."""

from __future__ import annotations

import functools
import importlib
import os
import runpy
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zeromatrix.protocol.jobs import CommandJob, ScriptJob

from .. import adaptations, device, frameworks
from ..base.patching import when_imported, wrap
from ..base.reporter import Reporter
from ..base.stops import describe
from ..frameworks import trainer
from ..sandbox.guards import Guards
from ..sandbox.journal import Journal
from ..sandbox.places import SandboxPlaces
from ..sandbox.shortcut import read_untraced
from . import following, functions, launchers, programs
from .following import Follower

# Set once an engine has started: what a script launches after that, such as an evaluation, is its own affair.
TRAINING = "ZEROMATRIX_TRAINING"
SECOND_LAUNCHER = "the ranks start a launcher themselves; start the training with only one"
# Run as __main__, these would be another copy than the one that is patched.
LAUNCHER_MAINS = ("torch.distributed.run", "deepspeed.launcher.runner", "accelerate.commands.launch")
# A program that gets to one of these with no launcher before it is the training itself.
SIGNS_OF_TRAINING = (
    ("torch.distributed.distributed_c10d", "", "init_process_group"),
    ("torch._tensor", "Tensor", "backward"),
    ("deepspeed.comm.comm", "", "init_distributed"),
    ("transformers.trainer", "Trainer", "__init__"),
    ("accelerate.accelerator", "Accelerator", "__init__"),
)
_MARK = os.environ.get(following.VARIABLE, "")


def follow_from_a_rank(job: ScriptJob, reporter: Reporter, guards: Guards) -> None:
    """A script that turns out to launch its ranks itself is ended, and the orchestrator follows it from its start."""
    follower = Follower(reporter.folder, lambda: reporter.abort(SECOND_LAUNCHER))
    launchers.follow(follower, guards, lambda: TRAINING not in os.environ)
    launchers.refuse_ray_train(reporter.abort)
    on_launch = (
        functools.partial(functions.as_this_rank, job, reporter)
        if job.is_parent_first
        else follower.launches_a_function
    )
    functions.follow(on_launch, lambda: TRAINING not in os.environ)
    if job.launcher_ranks is None:
        fitting = (0, job.ranks) if device.is_cpu() else (job.ranks,)  # 0 stands for all devices
        launchers.follow_lightning(follower, lambda ranks: ranks not in fitting and TRAINING not in os.environ)


def guard_descendants(reporter: Reporter) -> None:
    """For a rank: the Pythons that it starts get the guards, and it finds the stand-in programs first."""
    os.environ.update(following.variables_for_descendants(reporter))
    os.environ.update(programs.provide_for_a_rank(reporter.folder, reporter.rank))


def start() -> None:
    if not (found := following.own_job()):
        return
    job, reporter = found
    folder, guards = reporter.folder, Guards(job.sandbox, SandboxPlaces(job.sandbox), reporter)
    read_untraced(job.sandbox)
    frameworks.guard(guards)
    wrap(runpy, "_run_module_as_main", functools.partial(_running, guards.journal))
    device.select(job.accelerator.device_type)
    adaptations.apply_to_a_descendant(job)
    if isinstance(job, ScriptJob):
        follow_from_a_rank(job, reporter, guards)
    elif isinstance(job, CommandJob):
        _follow_from_a_command(folder, guards)
        if job.accelerator.device_type == "cpu":  # a program may check Trainer's arguments before it launches
            trainer.lift_cpu_refusals(reporter)


def _follow_from_a_command(folder: Path, guards: Guards) -> None:
    def noting(show: Any, kind: Any, error: BaseException, frames: Any) -> None:
        """A shell script may send the output to a log of its own."""
        (folder / following.EXCEPTION).write_text(describe(error), encoding="utf-8", errors="replace")
        show(kind, error, frames)

    def watch(owner: str, name: str, module: Any) -> None:
        wrap(getattr(module, owner) if owner else module, name, lambda *_, **__: follower.trains_itself())

    def parsing(parse: Any, /, *args: Any, **kwargs: Any) -> None:
        """A launcher reads Trainer's arguments too, and a download loads a model too. Only a training does both."""
        parse(*args, **kwargs)
        when_imported("transformers.modeling_utils", functools.partial(watch, "PreTrainedModel", "from_pretrained"))

    follower = Follower(folder, following.wait_to_be_killed)
    launchers.follow(follower, guards, lambda: True)
    launchers.follow_lightning(follower, lambda ranks: True)
    launchers.refuse_ray_train(follower.stop)
    functions.follow(follower.launches_a_function, lambda: True)
    for module, owner, name in SIGNS_OF_TRAINING:
        when_imported(module, functools.partial(watch, owner, name))
    when_imported("transformers.training_args", lambda module: wrap(module.TrainingArguments, "__post_init__", parsing))
    wrap(sys, "excepthook", noting)
    wrap(subprocess.Popen, "__init__", _starting)
    wrap(os, "execve", lambda execute, path, argv, env: execute(path, argv, _followed(env)))


def _starting(start: Any, /, *args: Any, env: Any = None, **kwargs: Any) -> None:
    start(*args, env=_followed(os.environ if env is None else env), **kwargs)


def _followed(variables: Mapping[Any, Any]) -> dict[str, str]:
    """A program may give its child a PYTHONPATH of its own, as torch does its compile workers."""
    own = {os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()}
    path = dict.fromkeys(filter(None, [following.STARTUP, *own.get("PYTHONPATH", "").split(os.pathsep)]))
    return {**own, "PYTHONPATH": os.pathsep.join(path), following.VARIABLE: _MARK}


def _running(journal: Journal, run: Any, name: str, *args: Any) -> Any:
    if name in LAUNCHER_MAINS:
        sys.exit(importlib.import_module(name).main())
    if name in programs.INSTALLERS and programs.skips_install(journal, name, sys.argv[1:]):
        sys.exit()
    return run(name, *args)
