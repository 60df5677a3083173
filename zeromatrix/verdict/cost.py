"""The rules on tensor memory and step time."""

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from zeromatrix.model.records import Result
from zeromatrix.protocol.measurements import SETTLED_STEPS
from zeromatrix.verdict.facts import Finding, Pair, Turns, Unchecked

MEMORY, TIME = ("memory",), ("time",)
# On a CPU, what a step holds beyond its lasting tensors is known in whole MiB.
HEAP_STEP_MB = 1
LEAST_CHANGE = 0.02
FEWEST_TURNS, MOST_TURNS = 3, 7
# Mann-Whitney's U at which chance is below 0.002, with MOST_TURNS runs on each side.
MOST_OVERLAPS = 2


class Memory(NamedTuple):
    """MiB in tensors on OLD and NEW, once tracing is over."""

    peak: tuple[float, float]
    # What stays between steps: the weights, the optimizer's state and whatever else is kept.
    lasting: tuple[float, float]


def memory(old: Result, new: Result) -> Memory | None:
    def settled(name: str) -> tuple[float, float]:
        was, now = ([getattr(step, name) or 0.0 for step in side.steps[-SETTLED_STEPS:]] for side in (old, new))
        return statistics.median_low(was), statistics.median_low(now)

    peak, lasting = settled("memory_mb"), settled("held_mb")
    passing = [round(most - least) for most, least in zip(peak, lasting, strict=True)]
    if new.row.device == "cpu" and all(lasting) and abs(passing[1] - passing[0]) == HEAP_STEP_MB:
        peak = lasting[0] + min(passing), lasting[1] + min(passing)
    return Memory(peak, lasting) if all(peak) else None


def settled_seconds(result: Result) -> list[float]:
    """The times of the steps in which nothing was traced any more; none where that is never so."""
    compiles = result.row.breaks is not None
    if compiles and not result.row.settled:
        return []
    steps = result.steps[-SETTLED_STEPS:] if compiles else result.steps[1:]
    return [step.seconds for step in steps if step.seconds]


def spread(seconds: Sequence[float]) -> str:
    if not seconds:
        return "an unknown time"
    return f"{statistics.median(seconds):.3g} s ({min(seconds):.3g} to {max(seconds):.3g})"


def is_decided(turns: Turns, limit: float) -> bool:
    return len(turns.new) >= MOST_TURNS or (len(turns.new) >= FEWEST_TURNS and _ratio(turns) <= limit)


def _ratio(turns: Turns) -> float:
    return statistics.median(turns.new) / statistics.median(turns.old)


def findings(pair: Pair, old: Result, new: Result) -> Iterator[Finding | Unchecked]:
    yield from _memory(pair, old, new)
    if pair.gates.time != "off" and not pair.in_upgrade:
        yield Unchecked(pair.key, "gates.time", "only `upgrade` has runs that take turns")


def _memory(pair: Pair, old: Result, new: Result) -> Iterator[Finding | Unchecked]:
    figures, limit = memory(old, new), pair.gates.memory
    if figures is None:
        yield Unchecked(pair.key, "memory", "a side has no figure")
        return
    (was, now), (kept, keeps) = figures
    if limit != "off" and now / was > limit:
        yield Finding("no-go", pair.key, f"peak {_rise(was, now)}; the gate is {limit:g}", MEMORY, part="cost")
    # DeepSpeed's default bucket takes a gigabyte, which would hide any rise in a small model.
    elif limit != "off" and kept and min(keeps - kept, now - was) > max((limit - 1) * kept, HEAP_STEP_MB):
        yield Finding(
            "no-go", pair.key, f"between steps, {_rise(kept, keeps)}; the gate is {limit:g}", MEMORY, part="cost"
        )
    elif abs(now / was - 1) > LEAST_CHANGE:
        yield Finding("change", pair.key, f"peak {_rise(was, now)}", part="cost")


def _rise(was: float, now: float) -> str:
    return f"tensor memory went from {was:.4g} to {now:.4g} MiB, {now / was:.3g} times as much"


def time_findings(pair: Pair, turns: Turns, limit: float) -> Iterator[Finding]:
    if not is_decided(turns, limit):
        text = "a run didn't settle or didn't train, so there is no step time; run more `steps`"
        yield Finding("could-not-tell", pair.key, text, part="cost")
    elif _ratio(turns) > limit:
        text = f"a step went from {spread(turns.old)} to {spread(turns.new)}, {_ratio(turns):.3g} times as long"
        if sum(now <= was for now in turns.new for was in turns.old) <= MOST_OVERLAPS:
            yield Finding("no-go", pair.key, f"{text}; the gate is {limit:g}", TIME, part="cost")
        else:
            yield Finding("could-not-tell", pair.key, f"{text}, but the runs overlap; use a quiet machine", part="cost")
