"""What the axes of parity, run on both sides of an upgrade, say of a difference between the two."""

import json
from collections.abc import Iterator
from dataclasses import replace

from zeromatrix.comparison.compare import Comparison
from zeromatrix.comparison.excuses import Fix
from zeromatrix.comparison.statements import Difference, Link
from zeromatrix.model.axes import Axis
from zeromatrix.model.records import Item
from zeromatrix.protocol.variation import AS_IT_IS, Variation
from zeromatrix.verdict.facts import Finding, Pair

COMPUTING: tuple[Axis, ...] = ("stage", "accumulation", "ranks", "compile")
BEARING: dict[str, tuple[Axis, ...]] = {"start": ("stage",), "loss": COMPUTING, "gradient": COMPUTING}


def bearing_on(difference: Difference) -> tuple[Axis, ...]:
    return BEARING.get(difference.kind, ())


def _by_axis(pair: Pair) -> Iterator[tuple[Item, Item]]:
    old, new = ({item.name: item for item in side.items} for side in pair.parity) if pair.parity else ({}, {})
    return ((old[name], new[name]) for name in old if name in new)


def _fails(item: Item) -> bool:
    return item.status in ("failed", "xfailed")


def _fixed(pair: Pair) -> list[Item]:
    """OLD's failures that NEW passes. A NEW with a failure of its own has verified nothing."""
    if any(_fails(now) and not _fails(was) for was, now in _by_axis(pair)):
        return []
    return [was for was, now in _by_axis(pair) if _fails(was) and now.status == "passed"]


def simpler_variation(pair: Pair) -> Variation | None:
    """The way of training in which OLD is free of the faults that NEW has fixed; None if it has fixed none."""
    against = {item.name: Variation(**json.loads(item.against)) for item in _fixed(pair)}
    if not against:
        return None
    split = against.get("accumulation") or against.get("ranks") or AS_IT_IS
    if {"accumulation", "ranks"} <= against.keys():
        fewer = against["ranks"]
        split = replace(
            split, ranks=fewer.ranks, micro_batch=fewer.micro_batch * fewer.accumulation // split.accumulation
        )
    return replace(split, stage=against.get("stage", AS_IT_IS).stage, uncompiled="compile" in against)


def fixes(pair: Pair) -> list[Fix]:
    """They excuse every computed difference, as `beyond_the_fix` judges those where OLD is correct."""
    return [
        Fix(f"the axis `{item.name}`", Link.FORWARD, of_the_start=json.loads(item.difference)["kind"] == "start")
        for item in (_fixed(pair) if pair.simpler else ())
    ]


def beyond_the_fix(pair: Pair, simple: Comparison | None) -> Iterator[Finding]:
    """NEW trains as its simpler run does. So the fix is all that has changed only if that run is the same as OLD's."""
    if pair.simpler is None:
        return
    lead = f"where both run without what OLD gets wrong on {' and '.join(f'`{each.name}`' for each in _fixed(pair))}"
    for each in simple.differences if simple else ():
        # It has no symptom: a search would hold each release to OLD as it is, and find the fix.
        yield Finding("no-go", pair.key, f"{lead}, {each.kind} still differs: {each.text}", difference=each)
    errors = [side.row.error for side in (pair.simpler.old, pair.simpler.new) if side and side.row.status != "passed"]
    doubts = [*errors, *(simple.doubts if simple else ())]
    if not (simple and simple.differences) and (doubts or not (simple and simple.evidence)):
        why = next(iter(doubts), "the comparison did not come to an end")
        yield Finding("could-not-tell", pair.key, f"{lead}, they can't be compared: {why}")


def new_fails(pair: Pair) -> bool:
    return any(_fails(now) for _, now in _by_axis(pair))


def which_is_correct(pair: Pair) -> str:
    every = list(_by_axis(pair))
    for was, now in every:
        if _fails(now) and was.status == "passed":
            return f"OLD is correct: NEW fails the axis `{now.name}` of `parity`, and OLD passes it"
    if both := [f"`{now.name}`" for was, now in every if _fails(was) and _fails(now)]:
        return f"Neither is correct: both fail {' and '.join(both)} in `parity`"
    if passed := [f"`{now.name}`" for was, now in every if was.status == now.status == "passed"]:
        return f"Both pass {' and '.join(passed)} in `parity`, so that doesn't say which is correct"
    return ""
