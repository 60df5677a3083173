"""How a run differs from the one that the user would start."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from zeromatrix.protocol.stages import Stage

MICRO_BATCH, ACCUMULATION = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
WHOLE_BATCH = "train_batch_size"
MODEL_PARALLELISM = ("tensor_parallel", "sequence_parallel_size", "data_parallel_size")
PRECISIONS = ("fp16", "bf16", "bfloat16", "amp", "torch_autocast")

# The switches. Stored control runs have these words in their stacks' names.
UNCOMPILED, ON_CPU, FP32, NO_DROPOUT = "uncompiled", "on-cpu", "fp32", "no-dropout"
NO_CHECKPOINTING, PLAIN_KERNELS = "no-checkpointing", "plain-kernels"
# FSDP2 replicates the weights, for a script that can't do without it.
UNSHARDED = "unsharded"
# No padded position is trained. What attention gives there is up to its kernel, as it may attend to nothing.
NO_PADDED_TARGETS = "no-padded-targets"
# After its measured steps the script goes on to its own evaluation and saving.
FINISHING = "finishing"
# Its models are small copies, for an axis whose reference doesn't fit beside the real one.
SMALL = "small"
# Batch norm sees one sample alone, the routers' losses count nothing, and no pass changes a buffer.
UNCOUPLED = "uncoupled"
# What a step draws at random is the same for every sample, and so for every split.
SAME_DRAWS = "same-draws"
# It leaves its batches for other runs. With one of REGROUPINGS, it is given those instead of its own.
RECORDED = "recorded"
# One rank gets the ranks' micro-batches as one, or one after the other.
JOINED, IN_TURN = "joined", "in-turn"
# Each step's samples are sorted by length, or only put in the opposite order.
DEALT, REVERSED = "dealt", "reversed"
REGROUPINGS = (JOINED, IN_TURN, DEALT, REVERSED)
# With a regrouping: each sample comes twice, which tells a loss that is a sum from a mean.
DOUBLED = "doubled"
# It tests whether one sample's loss depends on the others.
ROWS_TRIED = "rows-tried"
# Every layer's output is moved by about one rounding.
PERTURBED = "nudged"
# Every seed that is set is another one, which tells weights that are drawn from those that are loaded.
RESEEDED = "reseeded"
# Each module's output is traced for the first micro-batch, as in a perturbed run.
MODULES = "modules"
# With MODULES: the model is compiled as in the user's own run.
COMPILED = "compiled"
# It starts from the checkpoint that another run saved by the script's own means.
RESUMED = "resumed"
# That checkpoint is of more ranks.
RESHARDED = "resharded"
# A run with one of these only helps to judge two others, and has no checks.
CONTROLS = (PERTURBED, RESEEDED, MODULES, COMPILED, RESUMED, DOUBLED, ROWS_TRIED)
STEADY_LOSS_SCALE = 256


@dataclass(frozen=True)
class Changes:
    """Each field's default leaves that setting as the user has it."""

    # The probe applies probe/changes/NAME.py for each that has such a file.
    switches: tuple[str, ...] = ()
    stage: Stage | None = None
    ranks: int = 0
    micro_batch: int = 0
    accumulation: int = 0
    # Another split or a shorter epoch changes the steps of an epoch, which must not move the schedule's end.
    last_step: int = 0
    epoch_steps: int = 0
    # Two splits overflow fp16 at other steps while the loss scale is still falling.
    loss_scale: int = 0
    # The script's own options that give it this split, as in `batch=8,accum=1`.
    options: str = ""

    def __post_init__(self) -> None:
        """Equal changes must be equal values, in whatever order they were made."""
        ordered = sorted(set(self.switches), key=lambda switch: (switch in CONTROLS, switch))
        object.__setattr__(self, "switches", tuple(ordered))

    def __contains__(self, switch: str) -> bool:
        return switch in self.switches

    def __bool__(self) -> bool:
        return self != NO_CHANGES

    def __or__(self, other: Changes) -> Changes:
        """Both together. Where both have a setting, the other's counts."""
        return replace(self, switches=self.switches + other.switches, **other.settings)

    @property
    def settings(self) -> dict[str, Any]:
        """The fields that are set, other than the switches."""
        changed = {name: value for name, value in vars(self).items() if value != getattr(NO_CHANGES, name)}
        return {name: value for name, value in changed.items() if name != "switches"}

    @property
    def regrouping(self) -> str:
        return next((switch for switch in REGROUPINGS if switch in self), "")

    @property
    def is_split(self) -> bool:
        return bool(self.accumulation or self.regrouping)

    @property
    def is_control(self) -> bool:
        return any(switch in CONTROLS for switch in self.switches)

    @property
    def is_short(self) -> bool:
        """Whether the first step shows all that the run is for."""
        return any(switch in self for switch in (MODULES, RESEEDED, DOUBLED, ROWS_TRIED))

    @property
    def applied(self) -> tuple[str, ...]:
        """With what the switches imply: the perturbation would break the graphs, and one step needs no compiler."""
        if PERTURBED in self or (self.is_short and COMPILED not in self):
            return (self | switched(UNCOMPILED)).switches
        return self.switches

    def of_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """A DeepSpeed config with this split and precision."""
        changed = dict(config)
        if self.accumulation:
            changed[ACCUMULATION] = self.accumulation
        if self.micro_batch and config.get(MICRO_BATCH) != "auto":
            changed[MICRO_BATCH] = self.micro_batch
        if self.loss_scale:
            changed["fp16"] = {**config.get("fp16", {}), "loss_scale": self.loss_scale}
        if self.ranks == 1:
            changed = _without(changed, MODEL_PARALLELISM)
        if self.stage == 0 and isinstance(zero := config.get("zero_optimization"), dict):
            changed["zero_optimization"] = _without(zero, ("offload_optimizer", "offload_param", "cpu_offload"))
        if FP32 in self:
            changed = _without(changed, ("data_types", "communication_data_type"))
            changed |= {key: {"enabled": False} for key in PRECISIONS if key in changed}
        return changed


NO_CHANGES = Changes()


def switched(*switches: str) -> Changes:
    return Changes(switches)


def _without(config: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in keys}


def stage_of(config: dict[str, Any]) -> Any:
    zero = config.get("zero_optimization", {})
    return zero.get("stage", 0) if isinstance(zero, dict) else int(zero)


def with_stage(config: dict[str, Any], stage: int) -> dict[str, Any]:
    zero = config.get("zero_optimization")
    return {**config, "zero_optimization": {**(zero if isinstance(zero, dict) else {}), "stage": stage}}
