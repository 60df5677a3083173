"""Trains the workload under ZeRO and torch.compile, and records what Dynamo did."""

from __future__ import annotations

import gc
import math
import resource
import statistics
import time
from pathlib import Path

from deepspeed.accelerator import get_accelerator

from . import breaks, canary, engine
from .dynamo import Recorder, own_counts, unreadable
from .job import Job
from .stack import prove_placement
from .stops import CouldNotTell, StackFault
from .workload import Workload

SETTLED_STEPS = 3


def run(job: Job, workload: Workload) -> None:
    recorder = Recorder()
    recorder.install()
    gc.freeze()  # all that the imports made; the model, which must be freed, comes after
    job.publish(doing="starting the engine")
    trainer = engine.start(workload.model(), job["ds_config"], job["backend"])
    prove_placement(job, trainer)

    traced, seconds, losses = [], [], []
    for step in range(job["steps"]):
        job.publish(phase="train", doing=f"step {step + 1} of {job['steps']}")
        batch = workload.batch(1 + step * job["ranks"] + job.rank)
        traces, start = recorder.traces, time.perf_counter()
        loss = workload.loss(trainer, batch, trainer.device)
        trainer.backward(loss)
        trainer.step()
        losses.append(loss.item())  # also waits for the device
        seconds.append(time.perf_counter() - start)
        traced.append(recorder.traces > traces)
        gc.collect(0)

    rows = breaks.rows(recorder.events, Path(job["root"]), Path(job["module"]), job["builtin"])
    figures = {
        **own_counts(),
        "settled": not any(traced[-SETTLED_STEPS:]),
        "compile_seconds": round(recorder.seconds, 2),
        "step_seconds": round(statistics.median(seconds[-SETTLED_STEPS:]), 4),
        "peak_memory_mb": _peak_bytes() >> 20,
    }
    if recorder.fault:
        raise unreadable(recorder.fault)
    if not any(traced) and not rows:
        raise CouldNotTell("Dynamo traced nothing: torch.compile is switched off here, or its internals have moved")
    canary.verify(recorder)
    job.publish(breaks=rows)
    job.measured(**figures)
    for step, value in enumerate(losses, 1):
        if not math.isfinite(value):
            raise StackFault(f"the loss is {value} at step {step}", phase="numerics")
    trainer.destroy()


def _peak_bytes() -> int:
    accelerator = get_accelerator()
    if accelerator._name == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    return int(accelerator.max_memory_allocated())
