"""Finds out how a script can be started here: as it is, without a launcher's variables, or with adaptations."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from zeromatrix.model.records import STAGE, Result
from zeromatrix.protocol.adaptations import Adapting

# A small copy's micro-batch has two samples, so that one is padded. If that is too much, it has one.
SMALL_MICRO_BATCH, FEW_STEPS = 2, 4
NO_ROOM = ("memory", "time", "too large")


@dataclass(frozen=True, kw_only=True)
class Freedom:
    """What a run may change about how it is started, if it doesn't train."""

    alone: bool = False
    device: bool = False
    kernels: bool = False
    small: bool = False
    batch: bool = False
    trials: bool = False


OF_A_FIRST_RUN = Freedom(alone=True, device=True, kernels=True, small=True, batch=True, trials=True)


def with_small_copies(adapting: Adapting, may: Freedom) -> Adapting:
    return replace(adapting, small=True, most_micro_batch=SMALL_MICRO_BATCH if may.batch else 0, most_steps=FEW_STEPS)


def first_that_trains(first: Adapting, may: Freedom, run: Callable[[Adapting], Result]) -> Adapting:
    """Gives the start whose result stands. `run` must remember its results, as it is asked for some again."""
    plain = _fitted(first, may, run)
    result = run(plain)
    if not _may_be_its_start(result):
        return plain
    most_telling = plain
    for other in _other_starts(plain, result, may):
        fitted = _fitted(other, may, run)
        if not _may_be_its_start(run(fitted)):
            return fitted
        # A script that relies on RANK fails for that alone, which says less than the failure that it had before.
        if most_telling == plain and run(fitted).row.error != result.row.error and fitted.device and not fitted.alone:
            most_telling = fitted
    return most_telling


def _may_be_its_start(result: Result) -> bool:
    row = result.row
    has_other_engine = STAGE in result.conditions_of("setting") and not row.optimizer_steps
    return row.cause in ("no device", "not started") and result.obstacles.script_has_started and not has_other_engine


def _other_starts(plain: Adapting, result: Result, may: Freedom) -> Iterator[Adapting]:
    lacks_device = result.row.cause == "no device"
    # A script that fails on several ranks for another cause is next tried on one, which still has its variables.
    if may.alone and (lacks_device or result.row.ranks == 1):
        yield replace(plain, alone=True)
    if may.device and not plain.device and (lacks_device or result.obstacles.mentions_cuda):
        # A script that finds its tensors on CUDA may call a kernel of its own, where it also has plain code.
        for cuda_tensors in (True, False):
            yield replace(plain, device=True, cuda_tensors=cuda_tensors)
            if may.alone:
                yield replace(plain, device=True, cuda_tensors=cuda_tensors, alone=True)


def _fitted(adapting: Adapting, may: Freedom, run: Callable[[Adapting], Result]) -> Adapting:
    """With a substitute for each kernel that fails, and with a model and a batch that fit."""
    while (further := _further(adapting, run(adapting), may)) != adapting:
        adapting = further
    if may.batch and adapting.most_micro_batch and run(adapting).row.cause == "not started":
        # It may need its whole batch, as one with groups of samples does.
        whole = replace(adapting, most_micro_batch=0)
        if run(whole).row.error != run(adapting).row.error:
            return whole
    return adapting


def _further(adapting: Adapting, result: Result, may: Freedom) -> Adapting:
    obstacles = result.obstacles
    if may.trials and obstacles.trial:
        return replace(adapting, trials=(*adapting.trials, obstacles.trial))
    if may.kernels and obstacles.kernel:
        return replace(adapting, kernels=(*adapting.kernels, obstacles.kernel))
    if result.row.cause in NO_ROOM and obstacles.can_shrink:
        if may.small and not adapting.small:
            return with_small_copies(adapting, may)
        if may.batch and adapting.small:
            return replace(adapting, most_micro_batch=1)
    return adapting
