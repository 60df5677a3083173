"""The runs that divide each step's samples otherwise, the best first.

The script is told the other split where it can be. If not, it is given its own recorded batches in other groups.
"""

from collections.abc import Iterator
from dataclasses import replace

from zeromatrix.axes.axis import NoVariant, OwnRun, Variant
from zeromatrix.model.reasons import Reason
from zeromatrix.model.records import Row
from zeromatrix.model.terms import Terms
from zeromatrix.protocol.changes import DEALT, IN_TURN, JOINED, NO_DROPOUT, RECORDED, SAME_DRAWS, Changes, switched
from zeromatrix.protocol.trace import TraceHeader

PLACEHOLDERS = "pass the script {micro_batch} and {accumulation}, and have it shard one global sample order by them"


def _factors(number: int) -> list[int]:
    return [factor for factor in range(2, number + 1) if number % factor == 0]


def other_accumulations(own_run: OwnRun) -> Iterator[Variant]:
    micro, steps = own_run.micro_batch, own_run.accumulation
    if not own_run.is_script:
        why = "a module's batches can't be joined; its `numerics` check compares accumulation with plain torch"
        raise NoVariant(Reason.DOES_NOT_APPLY, why)
    if steps == 1 and own_run.header.feeding.accumulation <= 1:
        raise NoVariant(Reason.DOES_NOT_APPLY, "the run doesn't accumulate; try it with an accumulation of 2 or more")
    if steps > 1 and own_run.may_take_batch and own_run.may_take_accumulation:
        yield from _in_fewer_batches(micro, steps, own_run)
    yield Variant(
        changes=switched(DEALT),
        shared=_recorded(own_run),
        description="the same samples dealt out again over each step's micro-batches",
        name="the run with other micro-batches",
        terms=Terms(regroups=True),
    )


def _recorded(own_run: OwnRun) -> Changes:
    return switched(RECORDED) | with_same_draws(own_run)


def with_same_draws(own_run: OwnRun) -> Changes:
    """For both runs, as another split would draw other random numbers."""
    return switched(NO_DROPOUT, SAME_DRAWS) | own_run.uncompiled if own_run.is_script else switched(NO_DROPOUT)


def _in_fewer_batches(micro: int, steps: int, own_run: OwnRun) -> Iterator[Variant]:
    where = " on each rank" if own_run.data_ranks > 1 else ""
    yield Variant(
        changes=own_run.split(micro * steps, 1),
        description=f"the same samples in one batch{where}",
        name="the one-batch run",
        why_right="one batch needs no accumulation",
    )
    fewer = [(micro * factor, steps // factor) for factor in _factors(steps)[:-1]]
    more = [(micro // factor, steps * factor) for factor in _factors(micro)]
    for size, count in (*fewer[:1], *more[:1]):
        yield Variant(
            changes=own_run.split(size, count),
            description=f"the same samples in {count} batches of {size}{where}",
            name=f"the run with accumulation {count}",
        )


def fewer_ranks(own_run: OwnRun) -> Iterator[Variant]:
    world, on_a_node = own_run.row.ranks or 1, (own_run.row.ranks or 1) // (own_run.row.nodes or 1)
    if world == 1:
        raise NoVariant(Reason.DOES_NOT_APPLY, "one rank only; try --ranks 2, or `ranks: 2` in matrix.yaml")
    if name := own_run.header.engines[0].guessed_split:
        why = f"nothing says how the ranks' parts of {name} fit together; set its `partition_dim`"
        raise NoVariant(Reason.INCONCLUSIVE, why)
    if own_run.model_parallelism and own_run.data_ranks == 1:
        yield Variant(
            changes=own_run.split(own_run.micro_batch, own_run.accumulation, ranks=1),
            description="the same run with the whole model on one rank",
            name="the run on one rank",
            why_right="it isn't split",
        )
        return
    counts = [world // factor for factor in _factors(world)]
    most = next(count for count in counts if count <= on_a_node or count % on_a_node == 0)
    for count in dict.fromkeys((1, 1 if own_run.model_parallelism else most)):
        yield from _on_ranks(own_run, count)
    if own_run.is_script and not own_run.model_parallelism:
        yield from _replayed_on_one_rank(own_run)


def _replayed_on_one_rank(own_run: OwnRun) -> Iterator[Variant]:
    """A script that keeps its global batch by accumulating more takes the ranks' batches in turn."""
    last_step = own_run.header.trainer.last_step if own_run.header.trainer else 0
    joined = Variant(
        changes=Changes((JOINED,), ranks=1, last_step=last_step),
        shared=_recorded(own_run),
        description="the batches of all ranks, joined on one",
        name="the run on one rank",
        why_right="one rank needs no reduction",
        terms=Terms(keeps_batch_option=True),
    )
    in_turn = replace(
        joined,
        changes=replace(joined.changes, switches=(IN_TURN,)),
        description="the batches of all ranks, taken in turn by one",
        terms=None,
    )
    return iter([joined, in_turn])


def _on_ranks(own_run: OwnRun, count: int) -> list[Variant]:
    factor, where = own_run.data_ranks // count, "one rank" if count == 1 else f"{count} ranks"
    larger = Variant(
        changes=own_run.split(own_run.micro_batch * factor, own_run.accumulation, ranks=count),
        description=f"the same samples on {where}",
        name=f"the run on {where}",
        why_right="one rank needs no reduction" if count == 1 else "",
    )
    more = replace(larger, changes=own_run.split(own_run.micro_batch, own_run.accumulation * factor, ranks=count))
    if not (own_run.has_handle or "accumulation" in own_run.placeholders):
        more = replace(more, why_unsure=f"the script may keep an accumulation beside the config's; {PLACEHOLDERS}")
    if not own_run.is_script:
        return [more]
    # The same micro-batches leave only the ranks to differ. Without accumulation, no other axis would join them.
    offered = [(larger, own_run.may_take_batch), (more, own_run.may_take_accumulation)]
    if own_run.accumulation != 1:
        offered.reverse()
    return [variant for variant, may_work in offered if may_work]


def why_the_same_split(own_run: OwnRun, row: Row, header: TraceHeader) -> str:
    has_same_passes = header.engines[0].micro_steps == own_run.header.engines[0].micro_steps
    if row.ranks == own_run.row.ranks and has_same_passes and not header.feeding.is_replayed:
        return f"the script's batches can't be changed from outside; {PLACEHOLDERS}"
    return ""
