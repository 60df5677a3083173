"""Do two runs start from the same weights? Weights that both draw at random need only be drawn alike."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from zeromatrix.base.text import counted, some
from zeromatrix.comparison.matching import joined_marks, marks_distance, matched, size_of, trained_rows
from zeromatrix.comparison.statements import BEGINNING, Difference, Doubt, NotCompared, Remark, Statement
from zeromatrix.comparison.trace import Array, EngineTrace, Trace, percent, rounding
from zeromatrix.protocol.trace import SKETCH_WIDTH

# Two draws of one distribution lie within this many standard errors, in a tensor of FEWEST values or more.
STANDARD_ERRORS, FEWEST = 6, 16
# The mean size over the root mean square tells a uniform draw from a normal one. Between two normal draws it varies by
# this share of a standard error (Geary's ratio).
SHAPE_ERROR = math.sqrt(2 * (1 - 3 / math.pi))
# Another seed must move a drawn tensor by at least this share of what lies between the two sides.
LEAST_REDRAWN = 0.3
# It is a difference all the same, as later samples may reach the tensor.
UNMOVED = "; in these steps that made no difference, as it got no gradient"


class Unequal(NamedTuple):
    """A tensor that the two sides would start from with other values."""

    name: str
    size: int
    old: Array
    new: Array
    dtypes: tuple[str, str]
    # Whether NEW then trained from OLD's value.
    handed_over: bool
    old_name: str = ""

    @property
    def distance(self) -> float:
        return marks_distance(self.old, self.new, self.size)


def structure(old: EngineTrace, new: EngineTrace) -> Iterator[Statement]:
    """Which tensors there are, which of them are trained, and in which dtype."""
    was, now, matching = old.header.tensors, new.header.tensors, matched(old, new)
    flipped = [match for match in matching.matches if was[match.old[0]].trained != now[match.new[0]].trained]
    if flipped := [match for match in flipped if size_of(now[match.new[0]])]:
        how = "trained by NEW, and not by OLD" if now[flipped[0].new[0]].trained else "trained by OLD, and not by NEW"
        has_moved = any(_has_moved(old, match.old) or _has_moved(new, match.new) for match in flipped)
        text = f"{flipped[0].name} is {how}{_more(len(flipped))}{'' if has_moved else UNMOVED}"
        yield Difference("start", flipped[0].name, BEGINNING, text, is_dormant=not has_moved)
    only = [[side[at] for at in places] for side, places in ((was, matching.only_old), (now, matching.only_new))]
    trained = [[tensor for tensor in unmatched if tensor.trained] for unmatched in only]
    sizes = [sum(map(size_of, tensors)) for tensors in trained]
    if sizes[0] != sizes[1]:
        lists = [some([f"{tensor.name} {tensor.shape}" for tensor in tensors]) or "nothing more" for tensors in trained]
        text = f"beside the weights that both have, OLD trains {lists[0]}, and NEW {lists[1]}"
        yield Difference("start", (trained[1] or trained[0])[0].name, BEGINNING, text, sizes[1], sizes[0])
    for side, unmatched in zip(("OLD", "NEW"), only, strict=True):
        if unmatched:
            names = some([tensor.name for tensor in unmatched])
            yield NotCompared(f"{counted(len(unmatched), 'tensor')} that only {side} has", names)
    if moved := [
        match for match in matching.matches if match.is_fused or was[match.old[0]].name != now[match.new[0]].name
    ]:
        first = moved[0]
        before, after = (
            some([side[at].name for at in places], 2) for side, places in ((was, first.old), (now, first.new))
        )
        yield Remark(f"OLD's {before} is NEW's {after}{_more(len(moved), 'renamed or fused')}")
    if cast := [match for match in matching.matches if was[match.old[0]].dtype != now[match.new[0]].dtype]:
        dtypes = f"{was[cast[0].old[0]].dtype} to {now[cast[0].new[0]].dtype}"
        yield Remark(f"{cast[0].name} went from {dtypes}{_more(len(cast), 'of another dtype')}")


def _has_moved(trace: EngineTrace, tensors: Sequence[int]) -> bool:
    rows = [row for at, row in trained_rows(trace).items() if at in tensors]
    return any(
        table not in trace.tables or trace.tables[table][:, rows].any() for table in ("gradient_norms", "update_norms")
    )


def _more(count: int, what: str = "like it") -> str:
    return f", with {counted(count - 1, 'more tensor')} {what}" if count > 1 else ""


def unequal(old: Trace, new: Trace) -> list[Unequal]:
    tensors = [
        Unequal(tensor.name, size_of(tensor), given, drawn, (tensor.dtype, tensor.dtype), True)
        for tensor, (drawn, given) in zip(new.header.replaced, new.replaced, strict=True)
    ]
    for before, after in zip(old.engines, new.engines, strict=False):
        tensors += unequal_in_training(before, after)
    return tensors


def unequal_in_training(old: EngineTrace, new: EngineTrace) -> list[Unequal]:
    return [tensor for tensor in _in_training(old, new) if tensor.distance > rounding(*tensor.dtypes)]


def _in_training(old: EngineTrace, new: EngineTrace) -> Iterator[Unequal]:
    was, now, matching = old.header.tensors, new.header.tensors, matched(old, new)
    for name, olds, news in matching.matches:
        size, dtypes = sum(size_of(now[at]) for at in news), (was[olds[0]].dtype, now[news[0]].dtype)
        yield Unequal(name, size, joined_marks(old, olds), joined_marks(new, news), dtypes, False, was[olds[0]].name)
    # Of trained tensors that have no match, the values can still be counted.
    olds, news = (
        tuple(at for at in places if side[at].trained)
        for side, places in ((was, matching.only_old), (now, matching.only_new))
    )
    if olds and (size := sum(size_of(was[at]) for at in olds)) == sum(size_of(now[at]) for at in news):
        marks = [joined_marks(side, places).copy() for side, places in ((old, olds), (new, news))]
        marks[0][:SKETCH_WIDTH] = marks[1][:SKETCH_WIDTH] = 0
        yield Unequal(now[news[0]].name, size, marks[0], marks[1], ("float32",) * 2, False, was[olds[0]].name)


def differently_distributed(tensors: Sequence[Unequal]) -> Difference | None:
    """Whether it was loaded or drawn, such a tensor is not the same start."""
    unlike = [tensor for tensor in tensors if tensor.size >= FEWEST and not _could_be_drawn_alike(tensor)]
    return _difference(unlike, "has different values") if unlike else None


def _could_be_drawn_alike(tensor: Unequal) -> bool:
    (mean, rms, mean_abs), (other_mean, other_rms, other_mean_abs) = tensor.old[-3:], tensor.new[-3:]
    if not (rms and other_rms):
        return False
    error = STANDARD_ERRORS / math.sqrt(tensor.size) + rounding(*tensor.dtypes)
    return bool(
        abs(math.log(other_rms / rms)) <= error
        and abs(mean - other_mean) <= 1.5 * error * rms
        and abs(mean_abs / rms - other_mean_abs / other_rms) <= SHAPE_ERROR * error
    )


def judged(tensors: Sequence[Unequal], sides: tuple[Trace, Trace], reseeded: tuple[Trace, Trace]) -> Statement:
    """`reseeded` are both sides once more, with other seeds."""
    if loaded := [tensor for tensor in tensors if not _is_drawn(tensor, sides, reseeded)]:
        return _difference(loaded, "is not drawn at random on both sides, and has different values")
    names = some([tensor.name for tensor in tensors])
    if all(tensor.handed_over for tensor in tensors):
        return Remark(f"both draw {counted(len(tensors), 'tensor')} at random ({names}), so NEW was given OLD's")
    advice = "initialize them before the engine starts, so that NEW can be given OLD's, or load them from a file"
    return Doubt("start", f"they draw different initial weights for {names}; {advice}")


def _is_drawn(tensor: Unequal, sides: tuple[Trace, Trace], reseeded: tuple[Trace, Trace]) -> bool:
    least = max(LEAST_REDRAWN * tensor.distance, 1e-7)
    if tensor.handed_over:
        # A reseeded run is given OLD's value too, and notes its own only where that is another.
        redrawn = [_own_marks(trace, tensor.name) for trace in reseeded]
        moves = [
            marks_distance(before, tensor.old if after is None else after, tensor.size)
            for before, after in zip((tensor.old, tensor.new), redrawn, strict=True)
        ]
        return min(moves) > least
    for side, again, name in zip(sides, reseeded, (tensor.old_name, tensor.name), strict=True):
        if _own_marks(again, name) is None and not any(tensor.name == name for tensor in unequal(side, again)):
            return False
    return True


def _own_marks(trace: Trace, name: str) -> Array | None:
    names = [tensor.name for tensor in trace.header.replaced]
    return trace.replaced[names.index(name)][0] if name in names else None


def _difference(tensors: Sequence[Unequal], how: str) -> Difference:
    first = tensors[0]

    def values(marks: Array, dtype: str) -> str:
        mean, rms = marks[-3:-1]
        return f"a mean of {mean:.3g} and a std of {np.sqrt(max(0.0, rms**2 - mean**2)):.3g} in {dtype}"

    text = (
        f"{first.name} {how}: off by {percent(first.distance)}, with {values(first.new, first.dtypes[1])} against "
        f"{values(first.old, first.dtypes[0])} on OLD{_more(len(tensors))}"
    )
    return Difference("start", first.name, BEGINNING, text, first.distance, rounding(*first.dtypes))
