"""Do the ranks share the samples out among them, and is each epoch shuffled anew?"""

from __future__ import annotations

import contextlib
import linecache
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch.utils.data import DistributedSampler

from zeromatrix.protocol.checks import Outcome, worst

from ..audit.watcher import Watcher
from ..base.imports import is_the_users
from ..inspection.replay import mapped
from ..tensors import ranks
from ..tensors.views import checksum
from ..trace import randomness
from ..trace.epochs import MOST_INDICES, Epoch, EpochWatch
from ..trace.inputs import InputWatch, named_tensors
from ._subject import Training, not_applicable, warning

# Fewer samples may come in the same order by chance.
FEWEST_SAMPLES = 4
SAME_BATCHES = "so each step sees only one rank's share of the batch; give the loader a DistributedSampler"


class Draw(NamedTuple):
    """One rank's first epoch."""

    indices: list[int]
    # The length of its dataset, and a mark of some of the samples. Each rank may have a dataset of its own.
    dataset: tuple[int, str]
    # Its sampler repeats samples on purpose.
    repeats: bool


class LoopWatch(Watcher):
    """Looks at the script's loop in its first pass."""

    def __init__(self) -> None:
        # The lengths of the model's inputs.
        self.batch_sizes: set[int] = set()
        # Whether the loop counts epochs and has no call of `set_epoch`, not even after the epoch.
        self.forgets_set_epoch = False
        self._has_looked = False

    def forward_starts(self, arguments: dict[Any, Any]) -> None:
        self.batch_sizes = self.batch_sizes or {len(tensor) for _, tensor in named_tensors(arguments)}

    def backward_starts(self) -> None:
        if self._has_looked:
            return
        self._has_looked = True
        codes = [frame.f_code for frame, _ in traceback.walk_stack(None)]
        names = {name for code in codes if is_the_users(code.co_filename) for name in code.co_names + code.co_varnames}
        # A framework's loop has its own means.
        is_frameworks = any("epoch" in code.co_varnames and not is_the_users(code.co_filename) for code in codes)
        counts_epochs = any("epoch" in name.lower() for name in names)
        self.forgets_set_epoch = counts_epochs and not is_frameworks and not _mentions_set_epoch()


def _mentions_set_epoch() -> bool:
    """In any of the user's files, as a helper may call it."""
    files = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
    own_files = [file for file in files if isinstance(file, str) and is_the_users(file)]
    return any("set_epoch(" in line.partition("#")[0] for file in own_files for line in linecache.getlines(file))


WATCHER = LoopWatch


def run(training: Training) -> Outcome:
    audit, mesh = training.audit, training.audit.engine.mesh
    epochs, loop = audit.watcher(EpochWatch).epochs, audit.watcher(LoopWatch)
    orders = [epoch.whole() for epoch in epochs[:2]]
    group = mesh.replicas if ranks.count(mesh.sequence) == 1 else None
    outcomes = list(_of_the_order(epochs, orders, loop.forgets_set_epoch))
    if ranks.count(group) > 1:
        shares_out = len(set(ranks.gathered(tuple(audit.watcher(EpochWatch).index_marks), group))) > 1
        outcomes += _of_the_inputs(ranks.gathered(audit.watcher(InputWatch).marks, group), shares_out=shares_out)
        # A script may load the same batch on every rank, and give the model only that rank's part of it.
        is_used_whole = any(orders[:1]) and len(epochs[0].batches[0]) in loop.batch_sizes
        draws = ranks.gathered(_draw(epochs[0], orders[0]) if is_used_whole else None, group)
        outcomes += _of_the_indices([draw for draw in draws if draw]) if all(draws) else ()
    elif not any(orders):
        return not_applicable("the ranks share no samples out, and no loader draws indices")
    return worst([*outcomes, Outcome("passed", 0, 0)])


def _of_the_inputs(by_rank: Sequence[dict[str, Any]], *, shares_out: bool) -> Iterator[Outcome]:
    steps = {tuple(tuple(marks.bags[at]) for marks in by_rank[0].values()) for at in range(_steps(by_rank[0]))}
    # Inputs that never change are a benchmark's, or no samples at all, as the coordinates of a field.
    if len(steps) < 2 or any(marks != by_rank[0] for marks in by_rank):
        return
    if shares_out:  # as for the noise of a GAN's generator
        yield warning(
            f"all {len(by_rank)} ranks give this model the same inputs; if they are noise, seed each rank apart"
        )
    else:
        yield Outcome("failed", len(by_rank), 1, f"all {len(by_rank)} ranks train on the same batches, {SAME_BATCHES}")


def _steps(inputs: dict[str, Any]) -> int:
    return min((len(marks.bags) for marks in inputs.values()), default=0)


def _samplers(sampler: Any) -> Iterator[Any]:
    """It and those inside it."""
    while sampler is not None:
        yield sampler
        attributes = getattr(sampler, "__dict__", {})
        sampler = next((attributes[name] for name in ("batch_sampler", "sampler") if name in attributes), None)


def _draw(epoch: Epoch, indices: list[int]) -> Draw | None:
    names = " ".join(type(sampler).__name__ for sampler in _samplers(epoch.sampler))
    replaces = any(getattr(sampler, "replacement", False) for sampler in _samplers(epoch.sampler))
    repeats = replaces or any(word in names for word in ("Repeat", "Weighted", "RASampler"))
    with contextlib.suppress(Exception), randomness.kept():  # the dataset is the script's own code
        size, marks = len(epoch.dataset), []
        for index in {0, size // 2, size - 1}:
            randomness.seed(0)
            marks.append(mapped(epoch.dataset[index], checksum))
        return Draw(indices, (size, repr(marks)), repeats)
    return None


def _of_the_indices(draws: Sequence[Draw]) -> Iterator[Outcome]:
    first, size = draws[0], draws[0].dataset[0]
    if any(draw.dataset != first.dataset or draw.repeats or len(draw.indices) >= MOST_INDICES for draw in draws):
        return
    if len(first.indices) >= FEWEST_SAMPLES and all(draw.indices == first.indices for draw in draws):
        yield Outcome("failed", len(draws), 1, f"all {len(draws)} ranks draw the same samples, {SAME_BATCHES}")
        return
    # A sampler fills the last batch of each rank with samples that it has drawn before.
    distinct = len({index for draw in draws for index in draw.indices})
    due = min(size, sum(len(set(draw.indices)) for draw in draws))
    has_own_repeats = any(len(set(draw.indices)) < 0.9 * len(draw.indices) for draw in draws)
    if distinct < due - len(draws) and not has_own_repeats:
        detail = (
            f"the ranks shuffle differently, so an epoch has {distinct} distinct samples instead of {due}, and repeats "
            "others. Give the sampler the same seed on every rank"
        )
        yield Outcome("failed", due - distinct, 0, detail)


def _of_the_order(epochs: Sequence[Epoch], orders: Sequence[list[int]], forgets_set_epoch: bool) -> Iterator[Outcome]:
    samplers = list(_samplers(epochs[0].sampler)) if epochs else []
    shuffles = any(getattr(one, "shuffle", None) is True or "Random" in type(one).__name__ for one in samplers)
    if not shuffles or len(orders[0]) < FEWEST_SAMPLES or orders[0] == sorted(orders[0]):
        return
    waits_for_epoch = any(type(one) is DistributedSampler and one.epoch == 0 for one in samplers)
    advice = "Call sampler.set_epoch(epoch) before each" if waits_for_epoch else "Seed the sampler only once"
    # A script may also look at a first batch before it trains.
    were_trained_on = len(epochs) > 1 and epochs[0].is_exhausted
    if were_trained_on and orders[0] == orders[1]:
        yield warning(f"the second epoch repeats the order of the first, though the sampler shuffles. {advice}")
    elif waits_for_epoch and forgets_set_epoch:
        yield warning(f"every further epoch will repeat the order of the first, though the sampler shuffles. {advice}")
