"""What is changed in every run of a command so that it can run here. Each adaptation has a function `apply`."""

from __future__ import annotations

import importlib
from dataclasses import replace

from zeromatrix.protocol.adaptations import DEVICE, GLOO, KERNELS, MATMUL, REWARDS, SMALL_MODEL
from zeromatrix.protocol.blame import MENTIONS_CUDA
from zeromatrix.protocol.jobs import CommandJob, ScriptJob, TrainingJob

from ..base.patching import when_imported
from ..base.reporter import Reporter
from . import callers, kernels

# Each adaptation's module, which is imported only where it is asked for.
MODULES = {
    DEVICE: "cuda",
    KERNELS: "kernels",
    SMALL_MODEL: "small_model",
    MATMUL: "matmul",
    REWARDS: "rewards",
    GLOO: "gloo",
}


def _asked_for(job: TrainingJob) -> list[str]:
    adapting = job.adapting
    flags = {DEVICE: adapting.device, KERNELS: adapting.kernels, SMALL_MODEL: adapting.small, MATMUL: adapting.matmul}
    # These two find out for themselves whether they are needed.
    flags[REWARDS] = flags[GLOO] = isinstance(job, ScriptJob) and job.adapts
    return [name for name, is_on in flags.items() if is_on]


def apply(job: TrainingJob, reporter: Reporter) -> None:
    """For a rank. Call it after the probe's other patches, so that those see what the adapted call does."""
    for name in _asked_for(job):
        importlib.import_module(f"{__name__}.{MODULES[name]}").apply(job, reporter)


def apply_to_a_descendant(job: CommandJob | TrainingJob) -> None:
    """A launcher or a loader's worker imports the script's code too. It must not import torch for nothing."""
    kernels.substitute(job.adapting.kernels)
    if job.adapting.device:
        when_imported("torch", lambda _: importlib.import_module(f"{__name__}.{MODULES[DEVICE]}").redirect(job))


def note_obstacles(error: BaseException, command: list[str], reporter: Reporter) -> None:
    """Says which adaptation may help a script that has stopped before its first step."""
    if not reporter.state.has_stepped:
        texts = [str(error), *command, *callers.sources(reporter.state.imports)]
        mentions_cuda = any(map(MENTIONS_CUDA.search, texts))
        obstacles = replace(reporter.state.obstacles, mentions_cuda=mentions_cuda, kernel=kernels.at_fault(error))
        reporter.publish(obstacles=obstacles)
