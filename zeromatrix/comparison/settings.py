"""Do two runs have the same settings and the same schedule? Rounding can't move these, so they must be equal."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from zeromatrix.base.text import counted
from zeromatrix.comparison.matching import trained_on_both, trained_rows
from zeromatrix.comparison.statements import END, Difference, Doubt, Link, NotCompared, Position, Statement
from zeromatrix.comparison.trace import Array, EngineTrace

# A setting may have passed through fp32.
TOLERANCE = 1e-5
# Near zero, a rate is judged against this share of its highest.
RATE_FLOOR = 0.01


def _equal(was: Any, now: Any) -> bool:
    if isinstance(was, list) and isinstance(now, list):
        return len(was) == len(now) and all(map(_equal, was, now))
    return not (isinstance(was, list) or isinstance(now, list)) and math.isclose(was, now, rel_tol=TOLERANCE)


def _figure(value: Any) -> float | None:
    return None if isinstance(value, list) else float(value)


def _weight_rows(old: EngineTrace, new: EngineTrace) -> list[tuple[str, int, int]]:
    was, now = trained_rows(old), trained_rows(new)
    return [
        (each.name, was[before], now[after])
        for each in trained_on_both(old, new)
        for before in each.old
        for after in each.new
    ]


def optimizer_settings(old: EngineTrace, new: EngineTrace) -> Iterator[Difference]:
    """Weight by weight, as a release may drop a group or split one. Each setting comes once, at its first step."""
    weights, seen = _weight_rows(old, new), {"lr"}
    for at, numbers in enumerate(zip(old.tables["settings"].tolist(), new.tables["settings"].tolist(), strict=False)):
        step = old.first_step + at
        by_pair: dict[tuple[int, int], list[str]] = {}
        for name, was, now in weights:
            by_pair.setdefault((numbers[0][was], numbers[1][now]), []).append(name)
        for (was, now), names in by_pair.items():
            before, after = old.header.settings[was], new.header.settings[now]
            for key in [
                key for key in before if key in after and key not in seen and not _equal(before[key], after[key])
            ]:
                seen.add(key)
                more = f" and {counted(len(set(names)) - 1, 'more weight')}" if len(set(names)) > 1 else ""
                text = f"{key} is {after[key]} against OLD's {before[key]} for {names[0]}{more}, from step {step} on"
                yield Difference(
                    "settings", key, Position(step, Link.UPDATE), text, _figure(after[key]), _figure(before[key])
                )


def clipping(old: EngineTrace, new: EngineTrace) -> Iterator[Difference]:
    for at, (was, now) in enumerate(zip(old.header.clipping, new.header.clipping, strict=False)):
        if not _equal(was, now):
            text = f"the gradient is clipped to {now:g} against OLD's {was:g}, where 0 is no clipping"
            position = Position(old.first_step + at, Link.OPTIMIZER_GRAD)
            yield Difference("settings", "gradient_clipping", position, text, now, was)
            break


def module_settings(old: EngineTrace, new: EngineTrace) -> Iterator[Difference]:
    seen = set()
    for module, before in old.header.module_settings.items():
        after = new.header.module_settings.get(module, {})
        for key in (key for key in before if key in after and not _equal(before[key], after[key])):
            if (name := "training" if key == "training" else "dropout") not in seen:
                seen.add(name)
                where = f"the module {module}" if module else "the model"
                text = f"{key} is {after[key]} against OLD's {before[key]} in {where}"
                position = Position(old.first_step, Link.FORWARD)
                yield Difference("settings", name, position, text, float(after[key]), float(before[key]))


def applied_dropout(old: EngineTrace, new: EngineTrace) -> Difference | None:
    """Of two uncompiled runs without dropout, which count what they would have applied."""
    if old.header.dropout_calls == new.header.dropout_calls:
        return None
    was, now = (
        " and ".join(f"{rate} {counted(count, 'time')}" for rate, count in side.header.dropout_calls.items())
        or "nothing"
        for side in (old, new)
    )
    text = f"NEW's forward pass drops out {now}, and OLD's {was}"
    return Difference("settings", "dropout", Position(old.first_step, Link.FORWARD), text)


def _rates(trace: EngineTrace, row: int) -> tuple[Array, Array]:
    """The steps at which a weight's rate is known, and that rate: as it was used, and then as it was played."""
    used = [trace.header.settings[number].get("lr", 0.0) for number in trace.tables["settings"][:, row]]
    steps, rates = trace.first_step + np.arange(len(used)), np.array(used, dtype=float)
    played, column = trace.tables.get("schedule"), 1 + trace.tables["groups"][row]
    if played is None or column >= played.shape[1]:
        return steps, rates
    coming = steps[-1] + 1 + played[:, 0] - played[0, 0]
    return np.concatenate([steps, coming.astype(int)]), np.concatenate([rates, played[:, column]])


def rates_of_groups(old: EngineTrace, new: EngineTrace) -> list[tuple[str, tuple[Array, Array], tuple[Array, Array]]]:
    """For each parameter group, one of its weights, and its steps and rates on both sides."""
    groups = {
        (old.tables["groups"][was], new.tables["groups"][now]): (name, was, now)
        for name, was, now in reversed(_weight_rows(old, new))
    }
    return [(name, _rates(old, was), _rates(new, now)) for name, was, now in groups.values()]


def schedule(old: EngineTrace, new: EngineTrace) -> Iterator[Statement]:
    """A rate that is off by one factor throughout is a setting, and any other is the schedule."""
    found = [_rate_difference(*group) for group in rates_of_groups(old, new)]
    for kind in ("settings", "schedule"):
        yield from sorted((each for each in found if each and each.kind == kind), key=lambda each: each.step)[:1]
    last = [int(_rates(side, 0)[0][-1]) for side in (old, new)]
    is_played = ["schedule" in side.tables for side in (old, new)]
    cut = old.header.schedule_cut or new.header.schedule_cut
    if cut and is_played[0] != is_played[1] and np.ptp(_rates(old if is_played[0] else new, 0)[1]):
        yield Doubt("schedule", f"only {'OLD' if is_played[0] else 'NEW'}'s schedule could be simulated: {cut}", END)
    elif cut:
        yield NotCompared(f"the learning rate after step {min(last)}", cut, is_beyond_reach=True)


def _rate_difference(weight: str, old: tuple[Array, Array], new: tuple[Array, Array]) -> Difference | None:
    steps, before, after = np.intersect1d(old[0], new[0], return_indices=True)
    was, now = old[1][before], new[1][after]
    limits = TOLERANCE * np.maximum(np.abs(was), RATE_FLOOR * np.abs(was).max())
    if not (differs := ~(np.abs(now - was) <= limits)).any():
        return None
    at = int(differs.argmax())
    step, position = int(steps[at]), Position(int(steps[at]), Link.UPDATE)
    values = f"the learning rate is {now[at]:.6g} against OLD's {was[at]:.6g} at step {step}, for {weight}"
    factor = float(now[at] / was[at]) if was[at] else 0.0
    if factor and (np.abs(now / factor - was) <= 2 * limits).all():
        text = f"{values}, a steady factor of {factor:.4g}"
        return Difference("settings", "lr", position, text, float(now[at]), float(was[at]), float(f"{factor:.4g}"))
    widest = int(np.abs(now - was).argmax())
    if widest != at:
        values += f"; the gap is widest at step {steps[widest]}, {now[widest]:.4g} against OLD's {was[widest]:.4g}"
    return Difference("schedule", "", position, values, float(now[at]), float(was[at]))


def warm_up_end(trace: EngineTrace) -> int:
    """The step at which the first group's rate is highest."""
    steps, rates = _rates(trace, 0)
    return int(steps[rates.argmax()])
