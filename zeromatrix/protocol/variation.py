"""How a run is made simpler than the user's own, and what that changes in a DeepSpeed config."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from zeromatrix.protocol.stages import Stage
from zeromatrix.protocol.trace import TrainerPlan

MICRO_BATCH, ACCUMULATION = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
WHOLE_BATCH = "train_batch_size"
MODEL_PARALLELISM = ("tensor_parallel", "sequence_parallel_size", "data_parallel_size")
# An epoch is shortened to this many steps, so that a restart can stop inside the second.
SHORT_EPOCH = 3
# What a run says where the engine's tool refuses to make a checkpoint fit for other ranks.
NOT_CONVERTED = "ds_to_universal can't convert the checkpoint"
LOST_SETTINGS = "from a universal checkpoint, ZeRO-3 gives every parameter group the first one's"


@dataclass(frozen=True)
class Variation:
    """Each field's default leaves that setting as the user has it."""

    stage: Stage | None = None
    ranks: int = 0
    micro_batch: int = 0
    accumulation: int = 0
    uncompiled: bool = False
    on_cpu: bool = False
    # Another split or a shorter epoch changes the steps of an epoch, which must not move the schedule's end.
    last_step: int = 0
    epoch_steps: int = 0
    # Two splits overflow fp16 at other steps while the loss scale is still falling.
    loss_scale: int = 0
    # It resumes a checkpoint that more ranks have saved.
    reshards: bool = False

    def of_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """`config` with this split and loss scale. One rank can't split the model."""
        found = dict(config)
        if self.accumulation:
            found[ACCUMULATION] = self.accumulation
        if self.micro_batch and config.get(MICRO_BATCH) != "auto":
            found[MICRO_BATCH] = self.micro_batch
        if self.loss_scale:
            found["fp16"] = {**config.get("fp16", {}), "loss_scale": self.loss_scale}
        if self.ranks == 1:
            found = {key: value for key, value in found.items() if key not in MODEL_PARALLELISM}
        return found


AS_IT_IS = Variation()


def stage_of(config: dict[str, Any]) -> Any:
    zero = config.get("zero_optimization", {})
    return zero.get("stage", 0) if isinstance(zero, dict) else int(zero)


def with_stage(config: dict[str, Any], stage: int) -> dict[str, Any]:
    zero = config.get("zero_optimization")
    return {**config, "zero_optimization": {**(zero if isinstance(zero, dict) else {}), "stage": stage}}


def stop_step(steps: int, planned: int, plan: TrainerPlan) -> int | None:
    """The step after which `parity` stops a run: inside an epoch, and inside the second if that begins early enough."""
    epoch_steps = plan.epoch_steps
    if not plan.resumes_inside_epochs:
        return first_epochs_end(steps, planned, plan)
    if _has_later_epochs(planned, epoch_steps) and epoch_steps <= max(steps // 2, SHORT_EPOCH):
        return epoch_steps + 1
    middle = min(steps, planned) // 2
    return middle - 1 if epoch_steps > 1 and middle % epoch_steps == 0 else middle


def first_epochs_end(steps: int, planned: int, plan: TrainerPlan) -> int | None:
    """None unless it comes early enough, and a step follows."""
    return plan.epoch_steps if 0 < plan.epoch_steps <= min(max(steps // 2, SHORT_EPOCH), planned - 1) else None


def _has_later_epochs(planned: int, epoch_steps: int) -> bool:
    """Whether a step would follow a stop inside the second epoch."""
    return 1 < epoch_steps < planned - 1


def needs_shorter_epochs(steps: int, planned: int, plan: TrainerPlan) -> bool:
    stop = stop_step(steps, planned, plan)
    return stop is None or (_has_later_epochs(planned, plan.epoch_steps) and stop < plan.epoch_steps)
