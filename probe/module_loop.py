"""The training loop that a module workload gets."""

from __future__ import annotations

import gc
import itertools
import statistics
import time
from pathlib import Path

from zeromatrix.protocol.jobs import NO_BACKEND, ModuleJob
from zeromatrix.protocol.measurements import SETTLED_STEPS

from . import engine, measured
from .audit.observer import Observer
from .base.reporter import Reporter
from .base.stops import StackFault, blaming_the_stack
from .compiling.breaks import Places
from .compiling.watch import CompileWatch
from .stack import prove_placement
from .workload import Workload

FEWEST_OPTIMIZER_STEPS = 4


def train(job: ModuleJob, reporter: Reporter, workload: Workload, observer: Observer) -> None:
    places = Places(Path(job.root), Path(job.module), job.builtin)
    watch = None if job.backend == NO_BACKEND else CompileWatch(places)
    gc.freeze()  # all that the imports made; the model, which must be freed, comes after
    reporter.publish(doing="starting the engine")
    with blaming_the_stack():
        model = workload.model()
        trainer = engine.start(model, engine.sized_for(model, job.ds_config, job.auto_sizes), job.backend)
    workload.note_dtypes(model)
    prove_placement(job, reporter, trainer)
    audit = next(audit for audit in observer.audits if audit.engine is trainer)

    accumulation = trainer.gradient_accumulation_steps()
    optimizer_steps = max(-(-job.steps // accumulation), FEWEST_OPTIMIZER_STEPS)
    # Dynamo's figures are those of `steps` steps, unless no optimizer step would be among them.
    counted = job.steps if job.steps >= accumulation else optimizer_steps * accumulation
    seconds, compiling = [], None
    for step in itertools.count(1):
        reporter.publish(phase="train", doing=f"step {step} of {max(step, optimizer_steps * accumulation)}")
        with blaming_the_stack():
            batch = workload.batch(1 + (step - 1) * job.ranks + reporter.rank)
            start = time.perf_counter() - observer.seconds
            loss = workload.loss(trainer, batch, trainer.device)
            trainer.backward(loss)
            trainer.step()
            loss.item()  # waits for the device
        seconds.append(time.perf_counter() - observer.seconds - start)
        if watch:
            watch.step_ended()
            compiling = watch.figures() if step == counted else compiling
        gc.collect(0)
        if step >= counted and measured.is_enough(audit, optimizer_steps):
            break
        if len(audit.trajectory) < step // accumulation:
            raise StackFault(f"the engine took {len(audit.trajectory)} optimizer steps in {step} micro-steps")

    if watch:
        watch.prove()
    measured.report(reporter, [audit], statistics.median(seconds[-SETTLED_STEPS:]), compiling)
