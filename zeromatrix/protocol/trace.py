"""The form of a trace."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

# A NumPy archive. Its array HEADER holds a `TraceHeader` as JSON, and each other is named `ENGINE/TABLE`.
TRACE_FILE, HEADER = "trace.npz", "header"

# A fold sums every FOLD_WIDTH-th value of a tensor. It is prime, so that no column always lands in the same sums.
FOLD_WIDTH = 1021
# A sketch is a fold's Fourier coefficients at these frequencies, as real and imaginary parts. It keeps distances, and
# the sketch of tensors that are laid end to end follows from theirs, which is how fused weights are matched.
FREQUENCIES = tuple(pow(10, number + 3, FOLD_WIDTH) for number in range(32))
# A weight's marks are its sketch, and then the mean, the root mean square and the mean absolute value.
SKETCH_WIDTH = 2 * len(FREQUENCIES)
# Checksums of samples add up modulo this.
CHECKSUM_PRIME = (1 << 31) - 1

# Inputs with such a word in their name describe the others, and change with their form.
DESCRIBING = ("mask", "position", "cache", "seq", "length")

# What makes a sample's loss depend on the others in its micro-batch.
BATCH_NORM, ROUTER_LOSS = "batch norm", "the routers' losses"


@dataclass
class TensorInfo:
    name: str
    shape: list[int]
    dtype: str
    is_buffer: bool = False
    trained: bool = False


@dataclass
class ModuleCall:
    name: str
    # Its number among the calls of that module, from 0.
    call: int
    kind: str
    # FILE:LINE of its forward method.
    source: str
    input_shape: list[int]
    output_shape: list[int]
    dtype: str


@dataclass
class EngineHeader:
    """The tables of a step have a row for each tensor that is `trained`."""

    tensors: list[TensorInfo] = field(default_factory=list)
    # The precision of the coarsest dtype that a gradient passes through.
    eps: float = 0.0
    # The distinct optimizer settings; the table `settings` has each weight's number in this list.
    settings: list[dict[str, Any]] = field(default_factory=list)
    clipping: list[float] = field(default_factory=list)
    skipped: list[bool] = field(default_factory=list)
    # The model's inputs, and whether each holds whole numbers. The orchestrator adds these from all ranks.
    inputs: dict[str, bool] = field(default_factory=dict)
    # Dropout rates and training modes, by module and attribute.
    module_settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Why the schedule was played no further, if not for its end.
    schedule_cut: str = ""
    # In the order in which they returned.
    calls: list[ModuleCall] = field(default_factory=list)
    # How often each rate of dropout was asked for in the first micro-batch of a run without dropout.
    dropout_calls: dict[str, int] = field(default_factory=dict)
    # The backward passes of the first step.
    micro_steps: int = 0
    # What makes the model depend on the split by design.
    couplings: list[str] = field(default_factory=list)
    # As `calls`, for the table `pooled`. The orchestrator adds these from all ranks.
    pooled_calls: list[ModuleCall] = field(default_factory=list)
    # The ranks of each kind that is on: pipeline, tensor or sequence.
    model_parallelism: dict[str, int] = field(default_factory=dict)
    # A weight whose coordinates in the whole model are a guess, if there is one.
    guessed_split: str = ""
    # Whether the module holds only a shard of some weight between its uses.
    has_shards: bool = False
    # How far its scheduler moves in one step, or 0 if that was not seen.
    schedule_stride: int = 0
    # In a run that tests it: whether the loss of one sample depends on what the model gives for the others.
    loss_joins_samples: bool = False


@dataclass
class Feeding:
    """How a script was seen to feed its model, on one rank."""

    micro_batch: int = 0
    accumulation: int = 0
    # The batches come from a DataLoader.
    has_loader: bool = False
    # Its steps or its loader's workers may draw random numbers.
    may_draw: bool = False
    # Each backward pass starts from a mean over its micro-batch, as it is.
    adds_means: bool = False
    # The script's options that are named like a batch size or an accumulation.
    options: dict[str, int] = field(default_factory=dict)
    # It was given another run's batches.
    is_replayed: bool = False


@dataclass
class TrainerPlan:
    """What a framework's own arguments say, where the probe can change them."""

    micro_batch: int
    accumulation: int
    # 0 where no split moves it.
    last_step: int
    # 0 where the data has no length.
    epoch_steps: int
    resumes_inside_epochs: bool = True
    # A resumed run is meant to have the samples of the unbroken one, from an epoch's start too.
    promises_order: bool = True


ObservedKind = Literal["buffer", "model", "evaluation input", "evaluation output", "file"]
OBSERVATION_WIDTH = 8


@dataclass(frozen=True)
class Observation:
    """Something that no optimizer moves. The table `observed` has a row of OBSERVATION_WIDTH numbers for each."""

    kind: ObservedKind
    name: str
    # It was seen before this step's update.
    step: int
    dtype: str
    size: int
    # For a file, whose weights. Its numbers are then the share of those that it holds.
    holds: str = ""


@dataclass
class TraceHeader:
    engines: list[EngineHeader]
    # Tensors that a run would have started from and that were replaced by OLD's, with the marks of each.
    replaced: list[TensorInfo] = field(default_factory=list)
    # The optimizer steps that the framework plans for this process, where it says.
    planned_steps: int | None = None
    # The step after which the script saved the checkpoint for a restart.
    saved_after: int | None = None
    why_unsaved: str = ""
    trainer: TrainerPlan | None = None
    # The micro-batch and the accumulation, where the script has options for both that the probe knows.
    split_options: list[int] = field(default_factory=list)
    # The steps during which the training's loader gave the last batch of an epoch.
    epoch_ends: list[int] = field(default_factory=list)
    # For each step, a checksum of indices that rank 0's loader drew, or 0.
    index_marks: list[int] = field(default_factory=list)
    # Whether it uses activation checkpointing, and its fused kernels.
    recomputes: bool = False
    kernels: list[str] = field(default_factory=list)
    trains_padded_positions: bool = False
    observations: list[Observation] = field(default_factory=list)
    # Whether the script came to its own end, with a loop that was not cut short.
    has_ended: bool = False
    feeding: Feeding = field(default_factory=Feeding)


def paired_in_order(old: Mapping[str, Sequence[int]], new: Mapping[str, Sequence[int]]) -> dict[str, str]:
    """From names with their shapes: OLD's name for each of NEW's, where both have equally many of a shape."""
    by_shape: dict[tuple[int, ...], tuple[list[str], list[str]]] = {}
    for side, shapes in enumerate((old, new)):
        for name, shape in shapes.items():
            by_shape.setdefault(tuple(shape), ([], []))[side].append(name)
    return {now: was for olds, news in by_shape.values() if len(olds) == len(news) for was, now in zip(olds, news)}
