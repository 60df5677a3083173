"""For each axis, the simpler runs that the user's own can be compared with, the best first; or why there is none."""

from collections.abc import Iterator
from dataclasses import replace

from zeromatrix.axes import room
from zeromatrix.axes.axis import NoVariant, OwnRun, Variant
from zeromatrix.model.reasons import Reason
from zeromatrix.model.records import Row
from zeromatrix.protocol.changes import (
    FINISHING,
    FP32,
    NO_CHANGES,
    NO_CHECKPOINTING,
    NO_PADDED_TARGETS,
    ON_CPU,
    PLAIN_KERNELS,
    RESHARDED,
    RESUMED,
    STEADY_LOSS_SCALE,
    UNSHARDED,
    Changes,
    switched,
)
from zeromatrix.protocol.restart import SHORT_EPOCH, needs_shorter_epochs
from zeromatrix.protocol.stages import DDP, FSDP2, Stage, is_zero, label
from zeromatrix.protocol.trace import TraceHeader

# The most independent comes first. ZeRO-1 and ZeRO-2 are one class, so neither can vouch for the other.
INDEPENDENT_STAGES: dict[Stage | None, list[Stage]] = {1: [0, 3], 2: [0, 3], 3: [0, 1, 2], FSDP2: [DDP]}


def other_stages(own_run: OwnRun) -> Iterator[Variant]:
    stages = INDEPENDENT_STAGES.get(own_run.row.stage, [])
    if is_zero(own_run.row.stage) and _trains_alike_under_ddp(own_run):
        stages = [DDP, *stages]
    if not stages:
        what = "lowest stage" if own_run.row.stage == 0 else "simplest engine"
        raise NoVariant(Reason.DOES_NOT_APPLY, f"{label(own_run.row.stage)} is the {what}")
    fitting = [stage for stage in stages if not room.lack_at_stage(own_run, stage)]
    # A stage that shards more can't stand in for one that is too large, as it may not suit the script.
    if fitting in ([], [3]):
        raise NoVariant(Reason.DOES_NOT_FIT, f"{at_stage(stages[0])} {room.lack_at_stage(own_run, stages[0])}")
    for stage in fitting:
        yield Variant(
            changes=Changes(stage=stage),
            description=f"the same run {at_stage(stage)}",
            name=f"the {label(stage)} run",
            why_unsure="the script may not be written for sharded weights" if stage == 3 else "",
        )


def unsharded(own_run: OwnRun) -> Variant:
    """For a script that calls FSDP2 itself. Raises NoVariant."""
    if not own_run.header.engines[0].has_shards:
        raise NoVariant(Reason.DOES_NOT_APPLY, "the script calls FSDP2 itself, and that shards nothing here")
    return Variant(
        changes=switched(UNSHARDED),
        description="the same run with whole weights on every rank",
        name="the unsharded run",
        why_right="whole weights need no gathering",
    )


def why_still_sharded(own_run: OwnRun, row: Row, header: TraceHeader) -> str:
    """The probe itself stops a run whose engine is not the one asked for."""
    is_the_same = own_run.row.stage == FSDP2 and header.engines[0].has_shards
    return "the script shards its weights by means that zeromatrix can't undo" if is_the_same else ""


def ddp_in_one_batch(own_run: OwnRun) -> Variant | None:
    """A framework accumulates in other code under DDP than under DeepSpeed, so the fault may be the DDP run's."""
    if not own_run.is_script or own_run.accumulation == 1:
        return None
    return Variant(
        changes=replace(own_run.split(own_run.micro_batch * own_run.accumulation, 1), stage=DDP),
        description="the same samples in one batch under DDP",
        name="the one-batch DDP run",
    )


def _trains_alike_under_ddp(own_run: OwnRun) -> bool:
    """In 16 bits DeepSpeed casts the weights and buffers where DDP doesn't, so a ZeRO stage is the fairer reference."""
    can_leave_deepspeed = not own_run.is_script or (own_run.header.trainer is not None and not own_run.config_optimizes)
    dtypes = ("fp32", "bf16") if own_run.row.stage == 0 else ("fp32",)
    return can_leave_deepspeed and not own_run.model_parallelism and own_run.row.dtype in dtypes


def at_stage(stage: Stage | None) -> str:
    return f"{'at' if is_zero(stage) else 'under'} {label(stage)}"


def resumed(own_run: OwnRun) -> Iterator[Variant]:
    if not own_run.is_script:
        why = "a module has no restart of its own; its `resume` check tries the engine's"
        raise NoVariant(Reason.DOES_NOT_APPLY, why)
    if not own_run.may_restart:
        raise NoVariant(Reason.TURNED_OFF, "the `resume` check is turned off")
    plan, steps = own_run.header.trainer, own_run.row.steps or 0
    if not (plan or own_run.has_restart_arguments):
        advice = "name the arguments that resume the script with --restart, or `restart` in matrix.yaml"
        raise NoVariant(Reason.NO_RESTART, f"only the engine's state was tried; {advice}")
    shared = NO_CHANGES
    is_left_for_later = not (own_run.header.saved_after or own_run.header.why_unsaved)
    if (
        plan
        and not own_run.has_restart_arguments
        and (is_left_for_later or needs_shorter_epochs(steps, own_run.header.planned_steps or steps, plan))
    ):
        shared = Changes(last_step=plan.last_step, epoch_steps=SHORT_EPOCH)
    yield Variant(
        changes=switched(RESUMED),
        shared=shared,
        description="the unbroken run",
        name="the resumed run",
        why_right="it should go on as if it had never stopped",
    )


def resharded(own_run: OwnRun) -> Changes:
    """How the user's checkpoint is resumed on one rank."""
    if own_run.model_parallelism:
        raise NoVariant(Reason.DOES_NOT_APPLY, "only the model's own library can join the parts of a split model")
    if own_run.generates:
        raise NoVariant(Reason.DOES_NOT_APPLY, "one rank would generate other tokens")
    if own_run.row.stage == 0 and own_run.row.dtype == "bf16":
        raise NoVariant(Reason.DOES_NOT_APPLY, "DeepSpeed has no universal checkpoint of ZeRO-0 in bf16")
    return own_run.split(own_run.micro_batch, own_run.accumulation * own_run.data_ranks, ranks=1) | switched(RESHARDED)


def without_checkpointing(own_run: OwnRun) -> Iterator[Variant]:
    if not own_run.header.recomputes:
        raise NoVariant(Reason.DOES_NOT_APPLY, "the run uses no activation checkpointing")
    yield Variant(
        changes=switched(NO_CHECKPOINTING),
        shared=own_run.uncompiled,
        description="the same run without it",
        name="the run without checkpointing",
        why_right="the other recomputes nothing",
    )


def with_plain_kernels(own_run: OwnRun) -> Iterator[Variant]:
    if not own_run.header.kernels:
        raise NoVariant(Reason.DOES_NOT_APPLY, "the run uses no fused attention and no kernel of Liger's")
    without_padding = switched(NO_PADDED_TARGETS) if own_run.header.trains_padded_positions else NO_CHANGES
    yield Variant(
        changes=switched(PLAIN_KERNELS),
        shared=own_run.uncompiled | without_padding,
        description="the same run with plain kernels",
        name="the run with plain kernels",
    )


def why_the_same_kernels(own_run: OwnRun, row: Row, header: TraceHeader) -> str:
    if set(own_run.header.kernels) <= set(header.kernels):
        return f"the script chooses {' and '.join(header.kernels)} by means that zeromatrix can't undo"
    return ""


def in_fp32(own_run: OwnRun) -> Iterator[Variant]:
    if own_run.row.dtype == "fp32":
        raise NoVariant(Reason.DOES_NOT_APPLY, "the run is in fp32")
    overflows = any(own_run.header.engines[0].skipped[:1])
    yield Variant(
        changes=switched(FP32),
        shared=own_run.uncompiled | Changes(loss_scale=STEADY_LOSS_SCALE if overflows else 0),
        description="the same run in fp32",
        name="the fp32 run",
        why_right="fp32 rounds less",
    )


def finishing(own_run: OwnRun) -> Iterator[Variant]:
    if not own_run.is_script:
        raise NoVariant(Reason.DOES_NOT_APPLY, "a module saves nothing itself; its `export` check tries the engine's")
    if own_run.why_no_ending:
        raise NoVariant(Reason.NO_SAVED_MODEL, own_run.why_no_ending)
    yield Variant(changes=switched(FINISHING), description="the trained model", name="the saved model")


def on_cpu(own_run: OwnRun) -> Iterator[Variant]:
    if own_run.row.accelerator == "cpu":
        raise NoVariant(Reason.DOES_NOT_APPLY, "the run is on the CPU; this axis needs an accelerator")
    room.require_room_on_the_cpu(own_run)
    yield Variant(
        changes=switched(ON_CPU),
        shared=own_run.uncompiled,
        description="the same run on the CPU",
        name="the CPU run",
        why_right="torch's CPU kernels are the reference",
    )
