"""Compares two runs by their traces, and asks for a further run wherever a difference could mean two things."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from zeromatrix.comparison import forward, resuming, samples, series, settings, start, surroundings
from zeromatrix.comparison.effects import Effects, effects_of, first_not_finite
from zeromatrix.comparison.engine_pairs import (
    Pairs,
    differences_in_causes,
    draw_at_random,
    draw_differently,
    first_loss_gap,
    first_other_input,
    from_the_batch_option,
    have_no_gradient,
    have_same_first_loss,
    other_settings,
)
from zeromatrix.comparison.excuses import Excuses
from zeromatrix.comparison.gaps import WHOLE
from zeromatrix.comparison.reach import THE_LATER_STEPS, why_not_later
from zeromatrix.comparison.statements import (
    END,
    Agreement,
    Caveat,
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
    Tolerance,
)
from zeromatrix.comparison.trace import Damaged, EngineTrace, Trace, opened, percent, trace_of
from zeromatrix.model.differences import Control
from zeromatrix.model.reasons import Reason
from zeromatrix.model.records import Result
from zeromatrix.model.terms import Terms
from zeromatrix.protocol.changes import MODULES, NO_DROPOUT, PERTURBED, RESEEDED
from zeromatrix.protocol.restart import restart_steps

# With a limit above this, hardly any fault would show.
MOST_LIMIT = 0.35
# From this limit on, rounding alone gives another gradient altogether. One control run then bounds nothing.
CHAOTIC_LIMIT = 3.0
# Noise in fp32 that gives a higher limit is measured on the simpler run too. So many times that run's is no rounding.
USUAL_LIMIT_IN_FP32, SUSPECT_NOISE = 0.003, 20
# Clipping in 16 bits finds a norm that is off by less than this.
LEAST_EDIT = 0.05
Switches = tuple[str, ...]


class Lacking(Exception):
    """A run that the comparison can't go on without. It has not been made, or left no trace."""

    def __init__(self, controls: Sequence[Control], why: str = "") -> None:
        self.controls, self.why = controls, why


class TracedRuns:
    def __init__(
        self,
        old: Result,
        new: Result,
        excuses: Excuses,
        controls: Mapping[Control, Result],
        *,
        resumed_after: int,
        split_until: int | None,
        terms: Terms,
    ) -> None:
        """Raises Damaged."""
        self._terms = terms
        self._results, self._excuses, self._controls = (old, new), excuses, controls
        self._after, self._splits = resumed_after, split_until is not None
        # From here on the two have other samples, through no fault of either.
        self._end = END if split_until is None else Position(split_until + 1, Link.INPUT)
        if terms.across_precisions or terms.summed_over > 1:
            self._end = Position(1, Link.OPTIMIZER_GRAD)
        # A script that normalizes its gradients afterwards has a loss that follows the split.
        engines = [engine for trace in map(trace_of, (old, new)) if trace for engine in trace.engines]
        self._follows_edits = self._splits and any((abs(one.edit_factors - 1) > LEAST_EDIT).any() for one in engines)
        self._old, self._new = self._opened(old, "old"), self._opened(new, "new")
        self._pairs = list(zip(self._old.engines, self._new.engines, strict=False))
        self._from_the_option = list(from_the_batch_option(self._pairs)) if terms.keeps_batch_option else []
        self._end = min([self._end, *(difference.position for difference in self._from_the_option)])
        self.saw_samples = all(samples.common_inputs(*pair) for pair in self._pairs)
        other = first_other_input(self._pairs, across_splits=self._splits)
        self._other_input = other if other and other.position < self._end else None
        self._caveat = None
        if self._after and self._other_input:
            self._caveat = resuming.excuse_for(self._other_input, self._old, self._new, self._after)

    def _opened(self, result: Result, side: str) -> Trace:
        if result.trace is None:
            raise Damaged(result.row.error or f"{side.upper()} has none, so run it again")
        trace = opened(result.trace)
        if not (trace.engines and all("settings" in engine.tables for engine in trace.engines)):
            raise Damaged("zeromatrix doesn't know its layout, so its weights were not traced")
        if self._splits:
            return replace(trace, engines=[self._normalized(engine.pooled(), side) for engine in trace.engines])
        if side == "old" and any(engine.steps <= self._after for engine in trace.engines):
            raise Damaged(f"it has no step after step {self._after}")
        shift = EngineTrace.resumed_after if side == "new" else EngineTrace.without_first
        return (
            replace(trace, engines=[shift(engine, self._after) for engine in trace.engines]) if self._after else trace
        )

    def _normalized(self, engine: EngineTrace, side: str) -> EngineTrace:
        factors = engine.edit_factors if self._follows_edits else np.ones(engine.steps)
        return engine.scaled(factors / self._terms.summed_over if side == "new" else factors)

    def _traces(self, *wanted: Control) -> list[Trace]:
        """Raises Lacking."""
        if missing := [control for control in wanted if control not in self._controls]:
            raise Lacking(missing)
        traces = []
        for control in wanted:
            try:
                traces.append(self._opened(self._controls[control], control.side))
            except Damaged as why:
                run = f"{control.side.upper()}'s run {' and '.join(control.switches)}"
                raise Lacking([], f"{run} can't be used: {why}") from None
        return traces

    def causes(self) -> Iterator[Statement]:
        """The differences that rounding can't make: start, data, settings, schedule and length."""
        statements = [
            *(() if self._splits else self._lengths()),
            *(self._loaded_weights() if self._after else self._start()),
            *(statement for statement in other_settings(self._pairs) if statement not in self._from_the_option),
        ]
        for difference in self._from_the_option[:1]:
            why = f"the script may work it out from its batch size, which it was not told of: in NEW, {difference.text}"
            statements.append(NotCompared(f"the training from the update of step {difference.step} on", why))
        if self._other_input and (self._other_input.is_certain or self._caveat or self._excuses.gate is None):
            statements.append(self._of_other_input())
        if not self.saw_samples:
            statements.append(NotCompared("the samples", "no input that both sides give to the engine was seen"))
        elif not self._other_input:
            statements.append(Compared("data"))
        statements += [Compared("settings"), Compared("schedule")]
        if not self._after or "weights" in self._pairs[0][1].tables:
            statements.append(Compared("start"))
        if any(isinstance(statement, Difference | Doubt) for statement in statements):
            try:
                statements = list(self._unless_unrepeatable(statements))
            except Lacking as lack:
                statements += map(Need, lack.controls)
        yield from statements
        if not self._after and (why := why_not_later(self._results[1], self._new)):
            yield NotCompared(THE_LATER_STEPS, why, is_beyond_reach=True)

    def _lengths(self) -> Iterator[Difference]:
        old, new = self._results
        if self._after:
            wanted = restart_steps(old.row.steps or 0)
            old, new = old._replace(steps=old.steps[self._after :]).with_row(steps=wanted), new.with_row(steps=wanted)
        yield from series.lengths(old, new, self._after)
        if not self._after:
            yield from series.later_lengths(old, new, (self._old.header.has_ended, self._new.header.has_ended))
        was, now = self._old.header.planned_steps, self._new.header.planned_steps
        now = now and now + self._after
        if was and now and was != now:
            text = f"NEW plans {now} optimizer steps, and OLD {was}"
            yield Difference("length", "", Position(min(was, now) + 1, Link.INPUT), text, now, was)

    def _loaded_weights(self) -> Iterator[Difference]:
        for pair in self._pairs:
            yield from resuming.unloaded_weights(*pair)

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
            old, new = self._traces(Control("old", (RESEEDED,)), Control("new", (RESEEDED,)))
        except Lacking as lack:
            why = lack.why or "`upgrade` tells whether both draw it at random, and then gives NEW the weights of OLD"
            yield Doubt("start", f"{unequal[0].name} starts from different values; {why}")
            yield from map(Need, lack.controls)
        else:
            yield start.judged(unequal, (self._old, self._new), (old, new))

    def _of_other_input(self) -> Statement:
        assert self._other_input is not None
        if self._caveat:
            return self._caveat
        # Two shufflers differ from the first step on. Orders that part only later mean another training.
        is_late = self._other_input.step > (self._results[0].row.steps or 0)
        is_fault = self._after or is_late or not self._other_input.is_reordered
        return self._other_input.as_difference() if is_fault else self._other_input.as_doubt()

    def _unless_unrepeatable(self, statements: Sequence[Statement]) -> Iterator[Statement]:
        """What differs between two runs of OLD too says nothing of NEW."""
        (again,) = self._traces(Control("old", (PERTURBED,)))
        unrepeated = {
            difference.kind: difference
            for difference in differences_in_causes(list(zip(self._old.engines, again.engines, strict=False)))
        }
        for statement in statements:
            kind = statement.kind if isinstance(statement, Difference | Doubt) else None
            yield _unrepeatable(unrepeated[kind]) if kind in unrepeated and kind else statement

    def effects(self, horizon: Position) -> Iterator[Statement]:
        """The first computed difference before `horizon`, a doubt, or the agreement that there is none."""
        horizon = min(horizon, self._end)
        other = self._other_input if self._other_input and self._other_input.position < horizon else None
        bare = [effects_of(*pair, None, horizon, self._excuses) for pair in self._pairs]
        distance = max(
            (float(effects.gradient.figures[0, WHOLE]) for effects in bare if effects.gradient), default=None
        )
        if distance is not None and not (other or draw_differently(self._pairs)):
            yield Distance(distance)
        try:
            statements = list(self._computed(self._pairs, bare, (), horizon, places=not other))
        except Lacking as lack:
            statements = [*map(Need, lack.controls), self._without_noise(lack, distance or 0.0, horizon)]
        if other is None:
            yield from statements
        elif any(
            isinstance(statement, Difference | Doubt) and statement.position >= other.position
            for statement in statements
        ):
            yield from (statement for statement in statements if isinstance(statement, Need))
            yield from self._blaming_the_input()
        else:
            yield from statements
            if not any(isinstance(statement, Difference | Doubt) for statement in statements):
                yield Remark(f"the input {other.name} has a different shape or encoding, and the gradients agree")
                yield Compared("data")

    def surroundings(self, horizon: Position) -> Iterator[Statement]:
        """What no optimizer moves, as far as the training itself agrees."""
        old, new = (result.row for result in self._results)
        is_one_layout = (old.ranks, old.stage, old.dtype) == (new.ranks, new.stage, new.dtype) and not self._splits
        if not (self._terms.with_surroundings and is_one_layout and self._old.header.observations):
            return
        if draw_differently(self._pairs):
            yield NotCompared("buffers, second models and evaluations", "the two draw different random numbers")
        reach = {"resumed_after": self._after, "before": 0 if draw_differently(self._pairs) else horizon.step}
        if not surroundings.differences(self._old, self._new, None, **reach):
            return
        try:
            (perturbed,) = self._traces(Control("old", (PERTURBED,)))
        except Lacking as lack:
            yield from map(Need, lack.controls)
            yield Doubt(
                "state", lack.why or "a buffer or a second model differs, and no run has measured the noise", END
            )
            return
        for difference in surroundings.differences(self._old, self._new, perturbed, **reach):
            yield difference
            if not self._excuses.allows(difference.kind, difference.name):
                return

    def _blaming_the_input(self) -> Iterator[Statement]:
        try:
            yield from self._unless_unrepeatable([self._of_other_input()])
        except Lacking as lack:
            yield from (self._of_other_input(), *map(Need, lack.controls))

    def _computed(
        self, pairs: Pairs, bare: Sequence[Effects], switches: Switches, horizon: Position, places: bool
    ) -> Iterator[Statement]:
        """`bare` are the pairs' effects without any noise. Raises Lacking."""
        if max(effects.nearest for effects in bare) <= 1 and not any(
            effects.differences or effects.remarks for effects in bare
        ):
            yield from self._agreement(bare, horizon)
            return
        may_drop_dropout = not switches and draw_at_random(pairs) and not self._terms.same_draws
        if may_drop_dropout and draw_differently(pairs):
            if self._after and self._results[0].row.ranks == self._results[1].row.ranks:
                yield Caveat(resuming.OTHER_DRAWS)
            yield from self._without_dropout(horizon, places)
            return
        (perturbed,) = self._traces(Control("old", (*switches, PERTURBED)))
        own_pairs = [(pair[0], again) for pair, again in zip(pairs, perturbed.engines, strict=False)]
        if len(own_pairs) < len(pairs):
            raise Lacking([], "fewer engines train in OLD's perturbed run")
        if may_drop_dropout and draw_differently(own_pairs):
            yield from self._without_dropout(horizon, places)
            return
        if unrepeated := next(differences_in_causes(own_pairs), None):
            yield _unrepeatable(unrepeated)
            return
        if any(first_not_finite(*pair, horizon) for pair in own_pairs) and not any(
            first_not_finite(*pair, horizon) for pair in pairs
        ):
            raise Lacking([], "OLD's perturbed run has a gradient or an update that is not finite")
        measured = self._against_the_noise(pairs, perturbed, switches, horizon)
        differences = min(
            (effects.differences for effects in measured if effects.differences),
            key=lambda listed: listed[0].position,
            default=[],
        )
        tolerance = max(map(_first_limit, measured))
        noisy = tolerance > MOST_LIMIT and not self._terms.across_precisions
        if differences and tolerance > CHAOTIC_LIMIT and differences[0].kind in ("gradient", "update"):
            differences, noisy = [], True
        if (differences or noisy) and may_drop_dropout and not have_same_first_loss(pairs):
            yield from self._without_dropout(horizon, places)
        elif differences and draw_differently(pairs) and self._after:
            yield Caveat(resuming.OTHER_DRAWS, Position(self._after + 1, Link.FORWARD))
        elif differences and draw_differently(pairs) and not (self._terms.same_draws or differences[0].factor):
            yield Doubt("forward", "the two draw different random numbers in their passes, and not for dropout")
        elif differences:
            yield from (gap for effects in measured for gap in effects.gaps())
            yield from (profile for effects in measured for profile in effects.profiles())
            yield from self._placed(differences, pairs, switches, perturbed) if places else differences
        elif noisy:
            yield from (Tolerance(tolerance), _too_noisy(max(measured, key=_first_limit)))
        else:
            yield Tolerance(tolerance)
            yield from self._agreement(measured, horizon)

    def _against_the_noise(
        self, pairs: Pairs, perturbed: Trace, switches: Switches, horizon: Position
    ) -> list[Effects]:
        """That is OLD's noise, unless NEW rounds more coarsely, or OLD has much more of it than its simpler run."""

        def against(noises: Sequence[EngineTrace]) -> list[Effects]:
            return [
                effects_of(*pair, noise, horizon, self._excuses, has_slack=self._terms.rounds_otherwise)
                for pair, noise in zip(pairs, noises, strict=False)
            ]

        def against_news() -> list[Effects]:
            (of_new,) = self._traces(Control("new", (*switches, PERTURBED)))
            return against(
                [old.moved_like(new, again) for (old, new), again in zip(pairs, of_new.engines, strict=False)]
            )

        was, now = (side.row.dtype for side in self._results)
        if was not in (now, "bf16") and now != "fp32":
            return against_news()
        of_old = against(perturbed.engines)
        limit = max(map(_first_limit, of_old))
        if not (self._terms.suspects_old and was == "fp32" and limit > USUAL_LIMIT_IN_FP32):
            return of_old
        of_new = against_news()
        return of_new if limit > SUSPECT_NOISE * max(map(_first_limit, of_new)) else of_old

    def _without_dropout(self, horizon: Position, places: bool) -> Iterator[Statement]:
        switches = (NO_DROPOUT,)
        old, new = self._traces(Control("old", switches), Control("new", switches))
        pairs = list(zip(old.engines, new.engines, strict=False))
        is_compiled = any(side.row.breaks is not None for side in self._results)
        if not is_compiled and (difference := settings.applied_dropout(*pairs[0])):
            yield difference
            return
        yield Remark("dropout draws different masks on the two sides, so they were compared without it")
        bare = [effects_of(*pair, None, horizon, self._excuses) for pair in pairs]
        yield from self._computed(pairs, bare, switches, horizon, places)

    def _agreement(self, measured: Sequence[Effects], horizon: Position) -> Iterator[Statement]:
        yield from (remark for effects in measured for remark in effects.remarks)
        yield from (profile for effects in measured for profile in effects.profiles())
        if all(effects.gradient for effects in measured) and not have_no_gradient(self._pairs):
            yield Agreement(max(measured, key=lambda effects: effects.nearest).summary())
        elif horizon != self._end:
            yield Agreement("the two agree up to the difference")
        else:
            yield Doubt(None, "no step has a gradient or an update of weights that both sides train")

    def _placed(
        self, differences: Sequence[Difference], pairs: Pairs, switches: Switches, perturbed: Trace
    ) -> Iterator[Statement]:
        """A loss or a gradient that differs from the first step on may come from the forward pass."""
        first = differences[0]
        if self._after or first.step > 1 or first.position.link > Link.AUTOGRAD_GRAD:
            yield from differences
            return
        try:
            old, new = self._traces(Control("old", (*switches, MODULES)), Control("new", (*switches, MODULES)))
        except Lacking as lack:
            yield from differences
            yield from (Need(control, only_places=True) for control in lack.controls)
            return
        engines = list(zip(old.engines, new.engines, perturbed.engines, strict=False))
        yield from (forward.profile(*engine) for engine in engines)
        if module := next(filter(None, (forward.first_module(*engine) for engine in engines)), None):
            yield replace(module, text=f"{module.text}. As a result, {first.text}", factor=first.factor)
        else:
            agree = all(forward.outputs_agree(*engine) for engine in engines)
            if first.kind == "loss":  # a run that isn't compiled as the first was may not show the difference
                agree = agree and first_loss_gap([engine[:2] for engine in engines]) >= first_loss_gap(pairs) / 2
            if agree:
                yield Compared("forward")
                contrast = ", and the loss doesn't" if first.kind == "loss" else ""
                first = replace(first, text=f"{first.text}. The model's outputs agree{contrast}")
            yield first
            yield from differences[1:]

    def _without_noise(self, lack: Lacking, distance: float, horizon: Position) -> Statement:
        """What goes beyond the gate needs no noise to be called a difference."""
        first, has_other_draws = Position(self._after + 1, Link.FORWARD), draw_differently(self._pairs)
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


def _unrepeatable(difference: Difference) -> Doubt:
    advice = "zeromatrix has seeded Python, NumPy and torch, so look for a clock, threads, or streamed data"
    return Doubt(
        difference.kind, f"a second run of OLD differs from the first: {difference.text}; {advice}", difference.position
    )


def _first_limit(effects: Effects) -> float:
    gradient = effects.measures.get(Link.AUTOGRAD_GRAD)
    return float(gradient.limits[0, WHOLE]) if gradient else 0.0


def _too_noisy(effects: Effects) -> Doubt:
    gradient = effects.measures[Link.AUTOGRAD_GRAD]
    text = (
        f"the first gradients differ by {percent(gradient.figures[0, WHOLE])}, but rounding alone moves OLD's by "
        f"{percent(gradient.noise[0, WHOLE])}, which would hide most faults"
    )
    return Doubt("gradient", text, reason=Reason.TOO_NOISY)
