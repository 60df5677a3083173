"""Compares two runs by their traces, and asks for a further run wherever a difference could mean two things."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from zeromatrix.comparison import forward, samples, series, settings, start
from zeromatrix.comparison.effects import Effects, effects_of
from zeromatrix.comparison.excuses import Excuses
from zeromatrix.comparison.gaps import WHOLE
from zeromatrix.comparison.reach import why_not_later
from zeromatrix.comparison.statements import (
    END,
    Agreement,
    Compared,
    Difference,
    Distance,
    Doubt,
    Link,
    Need,
    NotCompared,
    Position,
    Remark,
    Statement,
)
from zeromatrix.comparison.trace import Damaged, EngineTrace, Trace, opened, percent
from zeromatrix.model.differences import Restart, Witness
from zeromatrix.model.records import Result
from zeromatrix.protocol.trace import MODULES, NO_DROPOUT, NUDGED, RESEEDED, RESUMED, restart_steps

# With a limit above this, hardly any fault would show.
MOST_LIMIT = 0.35
# Losses as near as this had the same dropout.
SAME_LOSS = 1e-6
Ways = tuple[str, ...]
# Each engine that trains, on two sides.
Pairs = Sequence[tuple[EngineTrace, EngineTrace]]


class Lacking(Exception):
    """A run that the comparison can't go on without. It has not been made, or left no trace."""

    def __init__(self, witnesses: Sequence[Witness], why: str = "") -> None:
        self.witnesses, self.why = witnesses, why


class TraceBasis:
    def __init__(
        self,
        old: Result,
        new: Result,
        excuses: Excuses,
        witnesses: Mapping[Witness, Result],
        restart: Restart | None,
        split_until: int | None = None,
    ) -> None:
        """Raises Damaged."""
        self._results, self._excuses, self._witnesses, self._after = (
            (old, new),
            excuses,
            witnesses,
            restart.after_step if restart else 0,
        )
        self._restart, self._splits = restart, split_until is not None
        # From here on the two have other samples, through no fault of either.
        self._end = END if split_until is None else Position(split_until + 1, Link.INPUT)
        self._old, self._new = self._opened(old, is_resumed=False), self._opened(new, is_resumed=bool(restart))
        self._pairs = list(zip(self._old.engines, self._new.engines, strict=False))
        other = _first_other_input(self._pairs)
        self._other_input = other if other and other.position < self._end else None

    def _opened(self, result: Result, is_resumed: bool) -> Trace:
        if result.trace is None:
            raise Damaged(result.row.error or "it has no trace")
        trace = opened(result.trace)
        if not (trace.engines and all("settings" in each.tables for each in trace.engines)):
            raise Damaged("zeromatrix doesn't know its layout, so its weights were not traced")
        if self._splits:
            return replace(trace, engines=[each.pooled() for each in trace.engines])
        shift = EngineTrace.resumed_after if is_resumed else EngineTrace.without_first
        return replace(trace, engines=[shift(each, self._after) for each in trace.engines]) if self._after else trace

    def _traces(self, *wanted: Witness) -> list[Trace]:
        """Raises Lacking."""
        named = [
            Witness(self._restart.side, (*each.ways, RESUMED)) if self._restart and each.side == "new" else each
            for each in wanted
        ]
        if missing := [each for each in named if each not in self._witnesses]:
            raise Lacking(missing)
        found = []
        for each in named:
            try:
                found.append(self._opened(self._witnesses[each], RESUMED in each.ways))
            except Damaged as why:
                raise Lacking([], f"{each.side.upper()}'s run {' and '.join(each.ways)} can't be used: {why}") from None
        return found

    def causes(self) -> Iterator[Statement]:
        found = [
            *(() if self._splits else self._lengths()),
            *(() if self._after else self._start()),
            *_settings(self._pairs),
        ]
        if self._other_input and (self._other_input.is_certain or self._excuses.gate is None):
            found.append(self._of_other_input())
        if not all(samples.common_inputs(*pair) for pair in self._pairs):
            found.append(NotCompared("the samples", "no input that both sides give to the engine was seen"))
        elif not self._other_input:
            found.append(Compared("data"))
        found += [Compared("settings"), Compared("schedule"), *[Compared("start")] * (not self._after)]
        if any(isinstance(each, Difference | Doubt) for each in found):
            try:
                found = list(self._unless_unrepeatable(found))
            except Lacking as lack:
                found += map(Need, lack.witnesses)
        yield from found
        if not self._after and (why := why_not_later(self._results[1], self._new)):
            yield NotCompared("the later steps", why, is_beyond_reach=True)

    def _lengths(self) -> Iterator[Difference]:
        old, new = self._results
        if self._after:
            wanted = restart_steps(old.row.steps or 0)
            old, new = old._replace(steps=old.steps[self._after :]).with_row(steps=wanted), new.with_row(steps=wanted)
        yield from series.lengths(old, new, self._after)
        was, now = self._old.header.planned_steps, self._new.header.planned_steps
        now = now and now + self._after
        if was and now and was != now:
            text = f"NEW plans {now} optimizer steps, and OLD {was}"
            yield Difference("length", "", Position(min(was, now) + 1, Link.INPUT), text, now, was)

    def _start(self) -> Iterator[Statement]:
        if (counts := [len(side.engines) for side in (self._old, self._new)])[0] != counts[1]:
            text = f"{counts[1]} of NEW's engines train, and {counts[0]} of OLD's"
            yield Difference("start", "", Position(1, Link.INPUT), text, counts[1], counts[0])
        for pair in self._pairs:
            yield from start.structure(*pair)
        if not (unequal := start.unequal(self._old, self._new)):
            return
        if difference := start.differently_distributed(unequal):
            yield difference
            return
        try:
            old, new = self._traces(Witness("old", (RESEEDED,)), Witness("new", (RESEEDED,)))
        except Lacking as lack:
            why = lack.why or "`upgrade` tells whether both draw it at random, and then gives NEW the weights of OLD"
            yield Doubt("start", f"{unequal[0].name} starts from different values; {why}")
            yield from map(Need, lack.witnesses)
        else:
            yield start.judged(unequal, (self._old, self._new), (old, new))

    def _of_other_input(self) -> Statement:
        assert self._other_input is not None
        is_fault = self._after or not self._other_input.is_reordered
        return self._other_input.as_difference() if is_fault else self._other_input.as_doubt()

    def _unless_unrepeatable(self, found: Sequence[Statement]) -> Iterator[Statement]:
        """What differs between two runs of OLD too says nothing of NEW."""
        (again,) = self._traces(Witness("old", (NUDGED,)))
        own = {each.kind: each for each in _own_differences(list(zip(self._old.engines, again.engines, strict=False)))}
        for each in found:
            kind = each.kind if isinstance(each, Difference | Doubt) else None
            yield _unrepeatable(own[kind]) if kind in own and kind else each

    def effects(self, horizon: Position) -> Iterator[Statement]:
        horizon = min(horizon, self._end)
        other = self._other_input if self._other_input and self._other_input.position < horizon else None
        bare = [effects_of(*pair, None, horizon, self._excuses) for pair in self._pairs]
        distance = max((float(each.gradient.figures[0, WHOLE]) for each in bare if each.gradient), default=None)
        if distance is not None and not (other or _draw_differently(self._pairs)):
            yield Distance(distance)
        try:
            found = list(self._computed(self._pairs, bare, (), horizon, places=not other))
        except Lacking as lack:
            found = [*map(Need, lack.witnesses), self._without_noise(lack, distance or 0.0, horizon)]
        if other is None:
            yield from found
        elif any(isinstance(each, Difference | Doubt) and each.position >= other.position for each in found):
            yield from (each for each in found if isinstance(each, Need))
            yield from self._blaming_the_input()
        else:
            yield from found
            if not any(isinstance(each, Difference | Doubt) for each in found):
                yield Remark(f"the input {other.name} has a different shape or encoding, and the gradients agree")
                yield Compared("data")

    def _blaming_the_input(self) -> Iterator[Statement]:
        try:
            yield from self._unless_unrepeatable([self._of_other_input()])
        except Lacking as lack:
            yield from (self._of_other_input(), *map(Need, lack.witnesses))

    def _computed(
        self, pairs: Pairs, bare: Sequence[Effects], ways: Ways, horizon: Position, places: bool
    ) -> Iterator[Statement]:
        """`bare` are the pairs' effects without any noise. Raises Lacking."""
        if max(each.nearest for each in bare) <= 1 and not any(each.differences or each.remarks for each in bare):
            yield from self._agreement(bare, horizon)
            return
        may_drop_dropout = not ways and _draws(pairs)
        if may_drop_dropout and _draw_differently(pairs):
            yield from self._without_dropout(horizon, places)
            return
        (nudged,) = self._traces(Witness("old", (*ways, NUDGED)))
        own_pairs = [(pair[0], again) for pair, again in zip(pairs, nudged.engines, strict=False)]
        if len(own_pairs) < len(pairs):
            raise Lacking([], "fewer engines train in OLD's nudged run")
        if may_drop_dropout and _draw_differently(own_pairs):
            yield from self._without_dropout(horizon, places)
            return
        if own := next(_own_differences(own_pairs), None):
            yield _unrepeatable(own)
            return
        found = [effects_of(*pair, own[1], horizon, self._excuses) for pair, own in zip(pairs, own_pairs, strict=True)]
        differences = min(
            (each.differences for each in found if each.differences), key=lambda each: each[0].position, default=[]
        )
        noisy = max(map(_first_limit, found)) > MOST_LIMIT
        if (differences or noisy) and may_drop_dropout and not _have_same_first_loss(pairs):
            yield from self._without_dropout(horizon, places)
        elif differences and _draw_differently(pairs):
            advice = "draw them from a generator of the script's own, seeded by the step"
            yield Doubt("forward", f"the model draws different random numbers, and not for dropout; {advice}")
        elif differences:
            yield from (gap for each in found for gap in each.gaps())
            yield from (profile for each in found for profile in each.profiles())
            yield from self._placed(differences, pairs, ways, nudged) if places else differences
        elif noisy:
            yield _too_noisy(max(found, key=_first_limit))
        else:
            yield from self._agreement(found, horizon)

    def _without_dropout(self, horizon: Position, places: bool) -> Iterator[Statement]:
        ways = (NO_DROPOUT,)
        old, new = self._traces(Witness("old", ways), Witness("new", ways))
        pairs = list(zip(old.engines, new.engines, strict=False))
        is_compiled = any(side.row.breaks is not None for side in self._results)
        if not is_compiled and (difference := settings.applied_dropout(*pairs[0])):
            yield difference
            return
        yield Remark("dropout draws different masks on the two sides, so they were compared without it")
        bare = [effects_of(*pair, None, horizon, self._excuses) for pair in pairs]
        yield from self._computed(pairs, bare, ways, horizon, places)

    def _agreement(self, found: Sequence[Effects], horizon: Position) -> Iterator[Statement]:
        yield from (remark for each in found for remark in each.remarks)
        yield from (profile for each in found for profile in each.profiles())
        if all(each.gradient for each in found):
            yield Agreement(max(found, key=lambda each: each.nearest).summary())
        elif horizon != self._end:
            yield Agreement("the two agree up to the difference")
        else:
            yield Doubt(None, "no step has a gradient or an update of weights that both sides train")

    def _placed(
        self, differences: Sequence[Difference], pairs: Pairs, ways: Ways, nudged: Trace
    ) -> Iterator[Statement]:
        """A loss or a gradient that differs from the first step on may come from the forward pass."""
        first = differences[0]
        if self._after or first.step > 1 or first.position.link > Link.AUTOGRAD_GRAD:
            yield from differences
            return
        try:
            old, new = self._traces(Witness("old", (*ways, MODULES)), Witness("new", (*ways, MODULES)))
        except Lacking as lack:
            yield from differences
            yield from (Need(each, only_places=True) for each in lack.witnesses)
            return
        engines = list(zip(old.engines, new.engines, nudged.engines, strict=False))
        yield from (forward.profile(*each) for each in engines)
        if module := next(filter(None, (forward.first_module(*each) for each in engines)), None):
            yield replace(module, text=f"{module.text}. As a result, {first.text}", factor=first.factor)
        else:
            agree = all(forward.outputs_agree(*each) for each in engines)
            if first.kind == "loss":  # a run that isn't compiled as the first was may not show the difference
                agree = agree and _first_loss_gap([each[:2] for each in engines]) >= _first_loss_gap(pairs) / 2
            yield from [Compared("forward")] * agree
            outputs = "The model's outputs agree" + ", and the loss doesn't" * (first.kind == "loss")
            yield replace(first, text=f"{first.text}. {outputs}") if agree else first
            yield from differences[1:]

    def _without_noise(self, lack: Lacking, distance: float, horizon: Position) -> Statement:
        """What goes beyond the gate needs no noise to be called a difference."""
        first, has_other_draws = Position(self._after + 1, Link.FORWARD), _draw_differently(self._pairs)
        if lack.why:
            return Doubt(None, lack.why, first)
        gated = (
            []
            if self._after or has_other_draws
            else series.beyond_gate(*self._results, self._excuses.gate or 0, self._excuses)
        )
        if gated and gated[0].position < horizon:
            return gated[0]
        if has_other_draws:
            seen, lacking = "dropout draws different masks", "no run without it is stored"
        else:
            seen, lacking = f"the first gradients differ by {percent(distance)}", "no run has measured the noise"
        text = f"{seen}, and that was not judged, as {lacking}; `compare` of two stacks or cells makes such runs"
        return Doubt(None, text, first)


def _first_other_input(pairs: Pairs) -> samples.OtherInput | None:
    found = filter(None, (samples.first_other_input(*pair) for pair in pairs))
    return min(found, key=lambda each: each.step, default=None)


def _settings(pairs: Pairs) -> Iterator[Statement]:
    for pair in pairs:
        for compared in (settings.module_settings, settings.clipping, settings.optimizer_settings, settings.schedule):
            yield from compared(*pair)


def _own_differences(pairs: Pairs) -> Iterator[Difference]:
    yield from (each for each in _settings(pairs) if isinstance(each, Difference))
    if other := _first_other_input(pairs):
        yield other.as_difference()
    for each in (each for pair in pairs for each in start.unequal_in_training(*pair)):
        yield Difference("start", each.name, Position(1, Link.INPUT), f"{each.name} starts from different values")


def _unrepeatable(own: Difference) -> Doubt:
    advice = "Python, NumPy and torch are seeded, so look for a clock, a generator without a seed, or streamed data"
    return Doubt(own.kind, f"a second run of OLD differs from the first: {own.text}; {advice}", own.position)


def _draws(pairs: Pairs) -> bool:
    return any(side.tables["draws"].any() for pair in pairs for side in pair)


def _draw_differently(pairs: Pairs) -> bool:
    return any(
        was != now for old, new in pairs for was, now in zip(old.tables["draws"], new.tables["draws"], strict=False)
    )


def _have_same_first_loss(pairs: Pairs) -> bool:
    return all(np.isclose(old.tables["loss"][0], new.tables["loss"][0], rtol=SAME_LOSS, atol=0) for old, new in pairs)


def _first_loss_gap(pairs: Pairs) -> float:
    return float(max(abs(old.tables["loss"][0] - new.tables["loss"][0]) for old, new in pairs))


def _first_limit(found: Effects) -> float:
    gradient = found.measures.get(Link.AUTOGRAD_GRAD)
    return float(gradient.limits[0, WHOLE]) if gradient else 0.0


def _too_noisy(found: Effects) -> Doubt:
    gradient = found.measures[Link.AUTOGRAD_GRAD]
    text = (
        f"the first gradients differ by {percent(gradient.figures[0, WHOLE])}, but rounding alone moves OLD's by "
        f"{percent(gradient.noise[0, WHOLE])}, which would hide most faults; train both sides in fp32, with a larger "
        "batch, or with deterministic kernels"
    )
    return Doubt("gradient", text)
