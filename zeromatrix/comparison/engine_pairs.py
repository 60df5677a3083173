"""Questions about two runs that are asked of each engine that trains in them."""

from collections.abc import Iterator, Sequence

import numpy as np

from zeromatrix.comparison import samples, settings, start
from zeromatrix.comparison.statements import Difference, Link, Position, Statement
from zeromatrix.comparison.trace import EngineTrace

# Losses as near as this had the same dropout.
SAME_LOSS = 1e-6
# Each engine that trains, on two sides.
Pairs = Sequence[tuple[EngineTrace, EngineTrace]]


def first_other_input(pairs: Pairs, *, across_splits: bool = False) -> samples.OtherInput | None:
    others = filter(None, (samples.first_other_input(*pair, across_splits=across_splits) for pair in pairs))
    return min(others, key=lambda other: other.step, default=None)


def from_the_batch_option(pairs: Pairs) -> Iterator[Difference]:
    """A scheduler that is stepped more often on more ranks follows from no batch size."""
    for old, new in pairs:
        has_same_stride = old.header.schedule_stride == new.header.schedule_stride
        for statement in (*settings.optimizer_settings(old, new), *settings.schedule(old, new)):
            if isinstance(statement, Difference) and (statement.kind == "settings" or has_same_stride):
                yield statement


def other_settings(pairs: Pairs) -> Iterator[Statement]:
    for pair in pairs:
        for compared in (settings.module_settings, settings.clipping, settings.optimizer_settings, settings.schedule):
            yield from compared(*pair)


def differences_in_causes(pairs: Pairs) -> Iterator[Difference]:
    yield from (statement for statement in other_settings(pairs) if isinstance(statement, Difference))
    if other := first_other_input(pairs):
        yield other.as_difference()
    for tensor in (tensor for pair in pairs for tensor in start.unequal_in_training(*pair)):
        yield Difference("start", tensor.name, Position(1, Link.INPUT), f"{tensor.name} starts from different values")


def have_no_gradient(pairs: Pairs) -> bool:
    """Weight decay alone moves the weights alike, whatever else the two would do."""
    return not any(side.tables["autograd_grad"].any() for pair in pairs for side in pair)


def draw_at_random(pairs: Pairs) -> bool:
    return any(side.tables["draws"].any() for pair in pairs for side in pair)


def draw_differently(pairs: Pairs) -> bool:
    return any(
        was != now for old, new in pairs for was, now in zip(old.tables["draws"], new.tables["draws"], strict=False)
    )


def have_same_first_loss(pairs: Pairs) -> bool:
    return all(np.isclose(old.tables["loss"][0], new.tables["loss"][0], rtol=SAME_LOSS, atol=0) for old, new in pairs)


def first_loss_gap(pairs: Pairs) -> float:
    return float(max(abs(old.tables["loss"][0] - new.tables["loss"][0]) for old, new in pairs))
