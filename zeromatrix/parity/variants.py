"""For each axis, the simpler runs that the user's own can be compared with, the best first; or why there is none."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import psutil

from zeromatrix.base.text import counted
from zeromatrix.comparison.trace import Trace
from zeromatrix.model.records import Row
from zeromatrix.protocol.stages import DDP, FSDP2, Stage, is_zero, label
from zeromatrix.protocol.variation import Variation

# A weight with its gradient, and what Adam adds to one that is trained.
BYTES_OF_A_WEIGHT, BYTES_OF_ITS_STATE = 4, 16
# What one core does in a second, and what a weight costs for each token that is trained on.
CORE_FLOPS, FLOPS_OF_A_WEIGHT = 3e10, 6
PLACEHOLDERS = "pass the script {micro_batch} and {accumulation}, and have it shard one global sample order by them"


@dataclass(frozen=True)
class Setup:
    """What is known of the user's run before it starts."""

    is_script: bool
    # The values of {micro_batch} and {accumulation}, for those that its command has.
    placeholders: dict[str, int]
    has_restart_arguments: bool
    may_restart: bool
    timeout: float
    # Its DeepSpeed config has an optimizer or a scheduler, which a script has no means to use without DeepSpeed.
    config_optimizes: bool = False


@dataclass(frozen=True)
class Own:
    """The user's own run, once it has trained."""

    setup: Setup
    row: Row
    trace: Trace
    # Its engine's, or its framework's where that has its own.
    micro_batch: int
    accumulation: int

    @property
    def has_handle(self) -> bool:
        """Whether it is meant to train on the same samples in another split."""
        header = self.trace.header
        return (
            bool(header.trainer or header.split_options)
            or len(self.setup.placeholders) == 2
            or not self.setup.is_script
        )

    @property
    def model_parallelism(self) -> dict[str, int]:
        return self.trace.engines[0].header.model_parallelism

    @property
    def data_ranks(self) -> int:
        """How many micro-batches the ranks work on at once."""
        return (self.row.ranks or 1) // math.prod(self.model_parallelism.values())

    def split(self, micro_batch: int, accumulation: int, ranks: int = 0) -> Variation:
        trainer = self.trace.header.trainer
        last_step = trainer.last_step if trainer else 0
        return Variation(ranks=ranks, micro_batch=micro_batch, accumulation=accumulation, last_step=last_step)


@dataclass(frozen=True)
class Variant:
    variation: Variation
    # As in "your gradient differs from ...", and as in "in ..., the loss is".
    description: str
    name: str
    # Why it is the one to believe where the two differ; empty if it isn't.
    why_right: str = ""
    # Why a difference may be the probe's own doing.
    why_unsure: str = ""


class NoVariant(Exception):
    """The axis doesn't apply. Its message says why, and what would make it run."""


def stage(own: Own) -> Iterator[Variant]:
    own_stage = own.row.stage
    lower: list[Stage] = list(reversed(range(own_stage))) if isinstance(own_stage, int) else []
    moves = (own.trace.header.trainer or not own.setup.is_script) and not own.model_parallelism
    fits = moves and not (own.setup.is_script and own.setup.config_optimizes) and own.row.dtype != "fp16"
    lower += [DDP] * bool(own_stage == FSDP2 or (fits and own_stage != DDP))
    if not lower:
        raise NoVariant(f"{label(own_stage)} is the {'lowest stage' if own_stage == 0 else 'simplest engine'}")
    for each in lower:
        yield Variant(Variation(stage=each), f"the same run {at_stage(each)}", f"the {label(each)} run")


def at_stage(stage: Stage | None) -> str:
    return f"{'at' if is_zero(stage) else 'under'} {label(stage)}"


def _factors(number: int) -> list[int]:
    return [factor for factor in range(2, number + 1) if number % factor == 0]


def accumulation(own: Own) -> Iterator[Variant]:
    micro, steps = own.micro_batch, own.accumulation
    if not own.setup.is_script:
        raise NoVariant(
            "a module's batches can't be joined; its `numerics` check compares accumulation with plain torch"
        )
    if steps == 1 and own.trace.engines[0].header.micro_steps > 1:
        raise NoVariant(f"the script accumulates by itself; {PLACEHOLDERS}")
    if steps == 1:
        raise NoVariant("the run doesn't accumulate; try it with an accumulation of 2 or more")
    each = " on each rank" if own.data_ranks > 1 else ""
    why = "one batch needs no accumulation"
    yield Variant(own.split(micro * steps, 1), f"the same samples in one batch{each}", "the one-batch run", why)
    fewer = [(micro * factor, steps // factor) for factor in _factors(steps)[:-1]]
    more = [(micro // factor, steps * factor) for factor in _factors(micro)]
    for size, count in (*fewer[:1], *more[:1]):
        name = f"the run with accumulation {count}"
        yield Variant(own.split(size, count), f"the same samples in {count} batches of {size}{each}", name)


def ranks(own: Own) -> Iterator[Variant]:
    world, on_a_node = own.row.ranks or 1, (own.row.ranks or 1) // (own.row.nodes or 1)
    if world == 1:
        raise NoVariant("one rank only; try --ranks 2, or `ranks: 2` in matrix.yaml")
    if name := own.trace.engines[0].header.guessed_split:
        raise NoVariant(f"nothing says how the ranks' parts of {name} fit together; set its `partition_dim`")
    if own.model_parallelism and own.data_ranks == 1:
        words = "the same run with the whole model on one rank", "the run on one rank", "it isn't split"
        yield Variant(own.split(own.micro_batch, own.accumulation, 1), *words)
        return
    counts = [world // factor for factor in _factors(world)]
    most = next(count for count in counts if count <= on_a_node or count % on_a_node == 0)
    for count in dict.fromkeys((1, 1 if own.model_parallelism else most)):
        factor, where = own.data_ranks // count, "one rank" if count == 1 else f"{count} ranks"
        words = f"the same samples on {where}", f"the run on {where}", "one rank needs no reduction" * (count == 1)
        larger = [Variant(own.split(own.micro_batch * factor, own.accumulation, count), *words)]
        unsure = f"the script may keep an accumulation of its own beside the config's; {PLACEHOLDERS}"
        is_sure = own.has_handle or "accumulation" in own.setup.placeholders
        more = [Variant(own.split(own.micro_batch, own.accumulation * factor, count), *words, unsure * (not is_sure))]
        # The same micro-batches leave only the ranks to differ. Without accumulation, no other axis would join them.
        yield from more if not own.setup.is_script else larger + more if own.accumulation == 1 else more + larger


def resharded(own: Own) -> Variation:
    """How the user's checkpoint is resumed on one rank."""
    if own.model_parallelism:
        raise NoVariant("only the model's own library can join the parts of a split model")
    if own.row.stage == 0 and own.row.dtype == "bf16":
        raise NoVariant("DeepSpeed has no universal checkpoint of ZeRO-0 in bf16")
    return replace(own.split(own.micro_batch, own.accumulation * own.data_ranks, 1), reshards=True)


def uncompiled(own: Own) -> Iterator[Variant]:
    if not own.row.compiled:
        raise NoVariant("nothing is compiled; `backend` in matrix.yaml compiles a workload that doesn't do so itself")
    why = "uncompiled torch is what the compiler must match"
    yield Variant(Variation(uncompiled=True), "the same run uncompiled", "the uncompiled run", why)


def on_cpu(own: Own) -> Iterator[Variant]:
    if own.row.accelerator == "cpu":
        raise NoVariant("the run is on the CPU; this axis needs an accelerator")
    tensors = [each for engine in own.trace.engines for each in engine.header.tensors]
    weights = sum(math.prod(each.shape) for each in tensors)
    trained = sum(math.prod(each.shape) for each in tensors if each.trained)
    world = own.row.ranks or 1
    needed = (weights * BYTES_OF_A_WEIGHT + trained * BYTES_OF_ITS_STATE) * world // (own.row.nodes or 1)
    if needed > (free := psutil.virtual_memory().available):
        sizes = f"about {needed / 2**30:.0f} GiB of the {free / 2**30:.0f} that are free"
        raise NoVariant(f"on the CPU it would take {sizes}; try a model with fewer layers, or fewer ranks")
    seconds = FLOPS_OF_A_WEIGHT * weights * _tokens(own.trace) / world / CORE_FLOPS
    if seconds > own.setup.timeout:
        advice = "try fewer --steps or a model with fewer layers, or raise `timeout`"
        raise NoVariant(f"on the CPU it would take about {counted(round(seconds / 60), 'minute')}; {advice}")
    variation = Variation(on_cpu=True, uncompiled=bool(own.row.compiled))
    yield Variant(variation, "the same run on the CPU", "the CPU run", "torch's CPU kernels are the reference")


def _tokens(trace: Trace) -> float:
    """In all of its steps; 0 for a model without tokens."""
    engine = trace.engines[0]
    columns = [at for at, are_tokens in enumerate(engine.header.inputs.values()) if are_tokens]
    return float(engine.tables["input_sizes"][:, columns].max(axis=1).sum()) if columns else 0.0
