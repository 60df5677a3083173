"""The training loop that a module workload gets."""

from __future__ import annotations

import gc
import math
import statistics
import time
from pathlib import Path

from . import engine
from .compiling.breaks import Places
from .compiling.watch import CompileWatch
from .protocol import SETTLED_STEPS, ModuleJob, Trained
from .reporter import Reporter
from .stack import peak_memory_mb, prove_placement
from .stops import StackFault, blaming_the_stack
from .training import Training
from .workload import Workload

OPTIMIZER_STEPS = 4


def train(job: ModuleJob, reporter: Reporter, workload: Workload) -> Training:
    watch = CompileWatch(Places(Path(job.root), Path(job.module), job.builtin))
    gc.freeze()  # all that the imports made; the model, which must be freed, comes after
    reporter.publish(doing="starting the engine")
    with blaming_the_stack():
        trainer = engine.start(workload.model(), job.ds_config, job.backend)
    prove_placement(job, reporter, trainer)

    accumulation = trainer.gradient_accumulation_steps()
    total = max(job.steps, OPTIMIZER_STEPS * accumulation)
    # Dynamo's figures are those of `steps` steps, unless no optimizer step would be among them.
    counted = job.steps if job.steps >= accumulation else total
    seconds, losses = [], []
    for step in range(total):
        reporter.publish(phase="train", doing=f"step {step + 1} of {total}")
        with blaming_the_stack():
            batch = workload.batch(1 + step * job.ranks + reporter.rank)
            start = time.perf_counter()
            loss = workload.loss(trainer, batch, trainer.device)
            trainer.backward(loss)
            trainer.step()
            losses.append(loss.item())  # also waits for the device
        seconds.append(time.perf_counter() - start)
        watch.step_ended()
        if step + 1 == counted:
            compiling = watch.figures()
        gc.collect(0)

    step_seconds = round(statistics.median(seconds[-SETTLED_STEPS:]), 4)
    trained = Trained(trainer.global_steps, step_seconds, peak_memory_mb(), compiling)
    watch.prove()
    reporter.publish(trained=trained)
    for step, value in enumerate(losses, 1):
        if not math.isfinite(value):
            raise StackFault(f"the loss is {value} at step {step}", phase="numerics")
    return Training(job, reporter, trainer, workload)
