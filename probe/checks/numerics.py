"""Checks that ZeRO and torch.compile give the same weight update as plain torch."""

from __future__ import annotations

import functools
import gc
import math
import sys
import traceback
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from zeromatrix.protocol.checks import Outcome
from zeromatrix.protocol.jobs import NO_BACKEND, ModuleJob

from .. import device
from ..base.meetings import Meetings
from ..base.reporter import Reporter
from ..base.stops import NotMeasured, Stop, blaming_the_stack, describe
from ..checkpoints.room import lack_of_room, ran_out_of_memory
from ..engines.layout import UnknownLayout
from ..engines.protocol import Engine, Overrides
from ..engines.weights import trainable
from ..modules import reference
from ..modules.reference import Plan, Weights, distance, gap
from ..modules.workload import LoadedWorkload
from ..trace.dropout import functional_dropout_off
from ._subject import Finished

# A small tensor can be all wrong without moving the overall error, so each has a loose limit too.
TENSOR_TOLERANCE = 0.5
# A tensor whose true gradient is zero holds only rounding: judge it against this share of a mean update.
TENSOR_FLOOR = 0.05
NOISE_MARGIN = 3


class Mismatch(NamedTuple):
    overall: float
    tensor: str
    tensor_error: float

    def exceeds(self, tolerance: float) -> bool:
        return not (self.overall <= tolerance and self.tensor_error <= max(TENSOR_TOLERANCE, tolerance))  # NaN too


def run(training: Finished) -> Outcome:
    job, workload = training.job, training.workload
    assert isinstance(job, ModuleJob) and workload is not None
    if reason := _lack_of_room(training, workload):
        return Outcome("skipped", detail=reason)
    torch._dynamo.reset()
    if job.backend == "inductor":
        import torch._inductor.config as inductor

        inductor.fallback_random = True  # draw the same random numbers as plain torch
    with functional_dropout_off():
        return _check(job, training.reporter, workload, training.meetings("numerics"))


def _lack_of_room(training: Finished, workload: LoadedWorkload) -> str:
    """Rank 0 builds and casts the whole model, and keeps its start and its end. The other ranks map those."""
    weights, trained = sum(workload.sizes.values()), sum(workload.sizes[name] for name in workload.trained)
    kept = 4 * (weights + trained)
    in_plain_torch = 16 * trained if device.is_cpu() else 0  # masters, gradients and two sums of them
    disk = kept if training.job.ranks > 1 else 0
    return lack_of_room(training.reporter.folder, disk, host=6 * weights + kept + in_plain_torch)


def _expectation(job: ModuleJob, workload: LoadedWorkload) -> tuple[Plan, Weights] | str:
    """The plan and the weights that it gives in plain torch, or why there are none."""
    try:
        plan = reference.make_plan(workload, job.ranks, device.current())
        expected = reference.train(plan, workload, device.current())
    except Stop as stop:
        return str(stop)
    except Exception as error:
        traceback.print_exc()
        return f"the numerics can't be checked: in plain torch, {describe(error)}"
    if not 0 < distance(expected, plan.start) < math.inf:
        return "the numerics can't be checked: plain torch gives no finite weight update"
    return plan, expected


def _shared_expectation(
    job: ModuleJob, reporter: Reporter, workload: LoadedWorkload, meetings: Meetings
) -> tuple[Plan, Weights] | str:
    if job.ranks == 1:
        return _expectation(job, workload)
    file = str(reporter.folder / "numerics.pt")
    if reporter.rank == 0:
        torch.save(_expectation(job, workload), file)
    meetings.gather()
    # Mapped, so that the ranks of a machine share one copy.
    return torch.load(file, weights_only=False, mmap=True)


def _check(job: ModuleJob, reporter: Reporter, workload: LoadedWorkload, meetings: Meetings) -> Outcome:
    expectation = _shared_expectation(job, reporter, workload, meetings)
    if isinstance(expectation, str):
        reason = ran_out_of_memory(expectation)
        return Outcome("skipped" if reason else "error", detail=reason or expectation)
    plan, expected = expectation
    gc.collect()  # plain torch's model
    reporter.publish(doing="checking numerics under the engine")

    tolerance = job.tolerance
    found = _under_engine(job, reporter.rank, workload, plan, expected, job.backend)
    figure = round(found.overall, 6) if math.isfinite(found.overall) else None
    if not any(meetings.gather(found.exceeds(tolerance))):
        return Outcome("passed", figure, tolerance)
    blame = "" if job.backend == NO_BACKEND else f"; {_without_compile(job, reporter, workload, plan, expected)}"
    if not found.exceeds(tolerance):
        return Outcome("passed", figure, tolerance)  # another rank has the mismatch, and reports it
    if excuse := _noise(workload, plan, expected, found, tolerance):
        return Outcome("error", figure, tolerance, excuse)
    if math.isnan(found.overall):
        what = "the weights hold NaN"
    elif found.overall > tolerance:
        what = f"the weight update is off by {found.overall:.2g} against plain torch (tolerance {tolerance:g})"
    else:
        what = f"the update of {found.tensor} is off by {found.tensor_error:.2g} against plain torch"
    return Outcome("failed", figure, tolerance, what + blame)


def _without_compile(
    job: ModuleJob, reporter: Reporter, workload: LoadedWorkload, plan: Plan, expected: Weights
) -> str:
    reporter.publish(doing="checking numerics without compile")
    gc.enable()
    try:
        uncompiled = _under_engine(job, reporter.rank, workload, plan, expected, NO_BACKEND)
    except Exception as error:
        return f"without compile: {describe(error)}"
    return "also wrong without compile" if uncompiled.exceeds(job.tolerance) else "correct without compile"


def _noise(workload: LoadedWorkload, plan: Plan, expected: Weights, found: Mismatch, tolerance: float) -> str:
    """A stack is not to blame where plain torch differs as much from itself."""
    trials: list[tuple[dict[str, Any], str]] = [({"noise": 10_000}, "the workload is random beyond dropout")]
    if workload.dtype != torch.float32:
        trials.append(({"dtype": torch.float32}, "the workload is this sensitive to rounding"))
    for how, cause in trials:
        try:
            other = reference.train(plan, workload, device.current(), **how)
            noise = _mismatch({name: gap(other.pop(name), value) for name, value in expected.items()}, expected, plan)
        except Exception as error:
            if reason := ran_out_of_memory(describe(error)):
                return f"the update is off by {found.overall:.2g}, and the noise can't be measured: {reason}"
            print(f"no noise estimate with {how}: {describe(error)}", file=sys.stderr)
            continue
        overall_explained = found.overall <= max(tolerance, NOISE_MARGIN * noise.overall)
        tensor_explained = found.tensor_error <= max(TENSOR_TOLERANCE, NOISE_MARGIN * noise.tensor_error)
        if overall_explained and tensor_explained:
            return (
                f"the numerics can't be judged: the update is off by {found.overall:.2g}, but plain torch differs "
                f"from itself by {noise.overall:.2g}: {cause}; see `tolerance` and `numerics` in matrix.yaml"
            )
    return ""


def _under_engine(
    job: ModuleJob, rank: int, workload: LoadedWorkload, plan: Plan, expected: Weights, backend: str
) -> Mismatch:
    with blaming_the_stack():
        model = plan.model(workload, plain=False)
        optimizer = functools.partial(torch.optim.SGD, lr=plan.rate)
        overrides = Overrides(optimizer, reference.ACCUMULATION, reference.FP16_LOSS_SCALE)
        engine = workload.adapter.start(replace(job, backend=backend), model, overrides)
        for micro_step in range(reference.STEPS * reference.ACCUMULATION):
            engine.backward(plan.loss(workload, engine.native, engine.device, micro_step, rank))
            engine.step()
            gc.collect(0)
    errors = {name: _error_of(engine, name, expected[name]) for name in trainable(model)}
    engine.destroy()
    return _mismatch(errors, expected, plan)


def _error_of(engine: Engine, name: str, expected: torch.Tensor) -> float:
    try:  # the module's own weights are rounded too coarsely to show a small update
        master = engine.read_master(name)
    except UnknownLayout as reason:
        raise NotMeasured(
            f"the numerics can't be checked without the fp32 master weight of {name}: {reason}"
        ) from reason
    # The next forward pass uses the module's copy, which must be the master, rounded.
    copy = engine.weights.read(name)
    return math.hypot(gap(master, expected), gap(copy, master.to(copy.dtype)))


def _mismatch(errors: dict[str, float], expected: Weights, plan: Plan) -> Mismatch:
    updates = {name: gap(value, plan.start[name]) for name, value in expected.items()}
    size = math.hypot(*updates.values())
    floor = TENSOR_FLOOR * size / math.sqrt(sum(value.numel() for value in expected.values()))
    relative = {
        name: errors[name] / max(update, floor * math.sqrt(expected[name].numel() or 1))
        for name, update in updates.items()
    }
    worst = max(relative, key=lambda name: relative[name])
    return Mismatch(math.hypot(*errors.values()) / size, worst, relative[worst])
