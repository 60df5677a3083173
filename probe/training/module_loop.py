"""The training loop that a module workload gets."""

from __future__ import annotations

import gc
import itertools
import statistics
import time
from pathlib import Path

from zeromatrix.protocol.jobs import NO_BACKEND, ModuleJob
from zeromatrix.protocol.measurements import SETTLED_STEPS

from ..audit.observer import Observer
from ..base.reporter import Reporter
from ..base.stops import StackFailed, blaming_the_stack
from ..compiling.breaks import Places
from ..compiling.dynamo import raise_recompile_limit
from ..compiling.watch import CompileWatch
from ..modules.workload import LoadedWorkload
from ..stack.placement import prove_placement
from ..trace.recorder import Recorder
from . import measured

FEWEST_OPTIMIZER_STEPS = 4


def train(job: ModuleJob, reporter: Reporter, workload: LoadedWorkload, observer: Observer, recorder: Recorder) -> None:
    places = Places(Path(job.root), Path(job.module), job.builtin)
    raise_recompile_limit()
    watch = None if job.backend == NO_BACKEND else CompileWatch(places)
    gc.freeze()  # all that the imports made; the model, which must be freed, comes after
    reporter.publish(doing="starting the engine")
    with blaming_the_stack():
        model = workload.model()
        engine = workload.adapter.start(job, model)
    workload.note_weights(engine)
    prove_placement(job, reporter, engine)
    audit = next(audit for audit in observer.audits if audit.engine.entry is engine.entry)

    accumulation = engine.arithmetic().accumulation
    optimizer_steps = max(-(-job.steps // accumulation), FEWEST_OPTIMIZER_STEPS)
    # Dynamo's figures are those of `steps` steps, unless no optimizer step would be among them.
    counted = job.steps if job.steps >= accumulation else optimizer_steps * accumulation
    seconds, compiling = [], None
    for step in itertools.count(1):
        reporter.publish(phase="train", doing=f"step {step} of {max(step, optimizer_steps * accumulation)}")
        with blaming_the_stack():
            batch = workload.batch(1 + (step - 1) * job.ranks + reporter.rank)
            start = time.perf_counter() - observer.seconds
            loss = workload.loss(engine.native, batch, engine.device)
            engine.backward(loss)
            engine.step()
            loss.item()  # waits for the device
        seconds.append(time.perf_counter() - observer.seconds - start)
        if watch:
            watch.step_ended()
            compiling = watch.figures() if step == counted else compiling
        gc.collect(0)
        if step >= counted and measured.is_enough(audit, optimizer_steps):
            break
        if len(audit.trajectory) < step // accumulation:
            raise StackFailed(f"the engine took {len(audit.trajectory)} optimizer steps in {step} micro-steps")

    if watch:
        watch.prove()
    measured.report(reporter, recorder, [audit], statistics.median(seconds[-SETTLED_STEPS:]), compiling)
