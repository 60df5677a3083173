"""Finds each tensor of OLD in NEW, also where a release has renamed it or fused it with others."""

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from zeromatrix.comparison.trace import Array, EngineTrace, rounding
from zeromatrix.protocol.trace import FOLD_WIDTH, FREQUENCIES, SKETCH_WIDTH, TensorInfo, paired_in_order

# The most kinds of weight that one fused tensor holds, as query, key and value.
MOST_FUSED = 3


class Match(NamedTuple):
    """The same values on both sides. A side has them in these of its tensors, laid end to end."""

    name: str
    old: tuple[int, ...]
    new: tuple[int, ...]

    @property
    def is_fused(self) -> bool:
        return len(self.old) + len(self.new) > 2


@dataclass
class Matching:
    matches: list[Match] = field(default_factory=list)
    # The tensors that only OLD has, and those that only NEW has.
    only_old: list[int] = field(default_factory=list)
    only_new: list[int] = field(default_factory=list)


def size_of(tensor: TensorInfo) -> int:
    return math.prod(tensor.shape)


def joined_sketch(sketches: Array, sizes: Sequence[int]) -> Array:
    """The sketch of tensors laid end to end, from theirs along the last but one axis."""
    half = len(FREQUENCIES)
    offsets = np.array([0, *itertools.accumulate(sizes)][:-1]) % FOLD_WIDTH
    turns = np.exp(2j * np.pi * np.outer(offsets, FREQUENCIES) / FOLD_WIDTH)
    total = ((sketches[..., :half] + 1j * sketches[..., half:SKETCH_WIDTH]) * turns).sum(axis=-2)
    return np.concatenate([total.real, total.imag], axis=-1)


def joined_marks(trace: EngineTrace, parts: Sequence[int]) -> Array:
    marks = trace.tables["start"][list(parts)]
    if len(parts) == 1:
        return np.asarray(marks[0])
    sizes = [size_of(trace.header.tensors[at]) for at in parts]
    mean, rms, mean_abs = marks[:, SKETCH_WIDTH:].T
    moments = np.average([mean, rms**2, mean_abs], axis=1, weights=np.maximum(sizes, 1e-9))
    return np.concatenate([joined_sketch(marks, sizes), [moments[0], np.sqrt(moments[1]), moments[2]]])


def marks_distance(old: Array, new: Array, size: int) -> float:
    """How far two tensors lie apart, as a share of their norm. The moments show a shift of all values."""
    rms = max(old[SKETCH_WIDTH + 1], new[SKETCH_WIDTH + 1])
    if not rms:
        return 0.0
    sketched = np.linalg.norm(old[:SKETCH_WIDTH] - new[:SKETCH_WIDTH]) / math.sqrt(size)
    return float(max(sketched, *np.abs(old - new)[SKETCH_WIDTH:]) / rms)


@functools.lru_cache(16)
def matched(old: EngineTrace, new: EngineTrace) -> Matching:
    was, now = old.header.tensors, new.header.tensors
    found = Matching(only_old=list(range(len(was))), only_new=list(range(len(now))))
    by_name = {(tensor.name, tuple(tensor.shape)): at for at, tensor in enumerate(was)}
    same = [(by_name.get((tensor.name, tuple(tensor.shape))), at) for at, tensor in enumerate(now)]
    _add(found, [Match(now[at].name, (before,), (at,)) for before, at in same if before is not None])
    for at in list(found.only_new):
        if parts := _parts_of(new, at, old, found.only_old):
            _add(found, [Match(now[at].name, parts, (at,))])
    for at in list(found.only_old):
        if parts := _parts_of(old, at, new, found.only_new):
            _add(found, [Match(was[at].name, (at,), parts)])
    left = [{each[at].name: at for at in own} for each, own in ((was, found.only_old), (now, found.only_new))]
    pairs = paired_in_order(
        {name: was[at].shape for name, at in left[0].items()}, {name: now[at].shape for name, at in left[1].items()}
    )
    if len(pairs) == len(left[0]) == len(left[1]):
        _add(found, [Match(name, (left[0][before],), (left[1][name],)) for name, before in pairs.items()])
    found.matches.sort(key=lambda match: match.new)
    return found


def _add(found: Matching, matches: Sequence[Match]) -> None:
    olds, news = ({at for match in matches for at in match[side]} for side in (1, 2))
    found.matches += matches
    found.only_old = [at for at in found.only_old if at not in olds]
    found.only_new = [at for at in found.only_new if at not in news]


def _parts_of(trace: EngineTrace, at: int, other: EngineTrace, free: Sequence[int]) -> tuple[int, ...]:
    """The free tensors of the other side that hold the same values as this one."""
    tensor, marks, theirs = trace.header.tensors[at], trace.tables["start"][at], other.header.tensors
    for parts in _candidates(tensor, theirs, free):
        limit = rounding(tensor.dtype, theirs[parts[0]].dtype)
        if marks_distance(marks, joined_marks(other, parts), size_of(tensor)) <= limit:
            return parts
    return ()


def _candidates(tensor: TensorInfo, theirs: Sequence[TensorInfo], free: Sequence[int]) -> Iterator[tuple[int, ...]]:
    size = size_of(tensor)
    yield from ((at,) for at in free if size_of(theirs[at]) == size)
    # A family is one weight of the same layer, once or for each of its experts.
    layer, families = re.findall(r"\d+", tensor.name)[:1], defaultdict(list)
    for at in free:
        name = theirs[at].name
        if re.findall(r"\d+", name)[: len(layer)] == layer and size_of(theirs[at]) < size:
            families[re.sub(r"\.\d+\.", ".*.", name)].append(at)
    for count in range(1, MOST_FUSED + 1):
        for chosen in itertools.permutations(families.values(), count) if len(families) < 20 else ():
            if sum(size_of(theirs[at]) for family in chosen for at in family) == size:
                yield tuple(itertools.chain(*chosen))
                if count > 1 and len(chosen[0]) > 1 and len(set(map(len, chosen))) == 1:
                    yield tuple(itertools.chain(*zip(*chosen, strict=True)))


def trained_rows(trace: EngineTrace) -> dict[int, int]:
    """For each trained tensor, its row in the tables of a step."""
    return {at: row for row, at in enumerate(at for at, each in enumerate(trace.header.tensors) if each.trained)}


def trained_on_both(old: EngineTrace, new: EngineTrace) -> list[Match]:
    was, now = trained_rows(old), trained_rows(new)
    return [each for each in matched(old, new).matches if was.keys() >= {*each.old} and now.keys() >= {*each.new}]
