"""Holds two runs together, causes before effects, and sorts each difference by what excuses it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from zeromatrix.comparison import series
from zeromatrix.comparison.excuses import Excuses
from zeromatrix.comparison.statements import (
    END,
    Agreement,
    Caveat,
    Compared,
    Difference,
    Distance,
    Doubt,
    Gap,
    Link,
    Need,
    NotCompared,
    Position,
    Profile,
    Remark,
    Statement,
    Tolerance,
)
from zeromatrix.comparison.trace import Damaged
from zeromatrix.comparison.traced import TracedRuns
from zeromatrix.model.differences import COMPUTED_KINDS, KINDS, SURROUNDING_KINDS, Control, DifferenceKind
from zeromatrix.model.reasons import Reason
from zeromatrix.model.records import Result
from zeromatrix.model.terms import USUAL_TERMS, Terms


@dataclass
class Comparison:
    # What nothing excuses, the first difference first.
    differences: list[Difference] = field(default_factory=list)
    allowed: list[Difference] = field(default_factory=list)
    # Each with the checks whose fix explains it.
    fixed: list[tuple[Difference, list[str]]] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)
    caveats: list[Caveat] = field(default_factory=list)
    not_compared: list[NotCompared] = field(default_factory=list)
    needs: list[Need] = field(default_factory=list)
    # Why the losses, gradients and updates count as the same or as excused. Empty unless that was shown.
    evidence: str = ""
    distance: float | None = None
    # Of the first gradient, where a control run has measured the noise.
    tolerance: float = 0.0
    saw_samples: bool = True
    # Where a computed difference was found: what it does to the gradient and to the update.
    gaps: dict[str, Gap] = field(default_factory=dict)
    # The rest is only shown: both runs, the step after which NEW's begins, and what was seen of each kind.
    runs: tuple[Result, Result] | None = None
    resumed_after: int = 0
    compared: set[DifferenceKind] = field(default_factory=set)
    doubted: set[DifferenceKind] = field(default_factory=set)
    profiles: list[Profile] = field(default_factory=list)


def compare(
    old: Result,
    new: Result,
    excuses: Excuses,
    controls: Mapping[Control, Result],
    *,
    resumed_after: int = 0,
    split_until: int | None = None,
    terms: Terms = USUAL_TERMS,
) -> Comparison:
    """Compares two runs by their traces. It runs nothing, and lists the control runs that it lacks as `needs`.

    With `resumed_after`, `new` was resumed from a checkpoint of that step, and is held to the rest of OLD's run.
    With `split_until`, the two split their batches differently, and have the same samples up to that step.
    """
    try:
        traces = TracedRuns(
            old, new, excuses, controls, resumed_after=resumed_after, split_until=split_until, terms=terms
        )
        return _Walk(old, new, excuses, resumed_after).along(traces)
    except Damaged as why:
        doubt = Doubt(None, f"a trace can't be used: {why}", reason=Reason.NO_TRACE)
        return Comparison(doubts=[doubt], runs=(old, new), resumed_after=resumed_after)


class _Walk:
    def __init__(self, old: Result, new: Result, excuses: Excuses, resumed_after: int) -> None:
        self._first_step = 1 + resumed_after
        self._old, self._new, self._excuses = old, new, excuses
        self._comparison = Comparison(runs=(old, new), resumed_after=self._first_step - 1)
        # What lies at or after it follows from a difference, and says nothing by itself.
        self._horizon = END
        # Whether the two have stopped being about the same thing, as with other weights or data.
        self._unrelated = False

    def along(self, traces: TracedRuns) -> Comparison:
        comparison, gate = self._comparison, self._excuses.gate
        comparison.saw_samples = traces.saw_samples
        for statement in traces.causes():
            self._note(statement)
        if gate is None:
            comparison.not_compared.append(NotCompared("trajectory", "gates.trajectory is off"))
            comparison.evidence = "every difference in the loss, the gradients and the updates is allowed"
        elif self._horizon > Position(self._first_step, Link.FORWARD):
            for statement in traces.effects(self._horizon):
                self._note(statement)
        elif not (comparison.differences or comparison.doubts or comparison.needs):
            comparison.evidence = (
                comparison.evidence or "everything that was computed follows from a fix or an allowed difference"
            )
        if gate is not None and not (comparison.differences or comparison.doubts or comparison.needs):
            for statement in traces.surroundings(self._horizon):
                self._note(statement)
        has_effects = any(difference.kind not in SURROUNDING_KINDS for difference in comparison.allowed)
        if gate is not None and has_effects and self._first_step == 1:
            self._hold_to_gate(gate)
        comparison.differences.sort(key=lambda difference: (difference.step, KINDS.index(difference.kind)))
        return comparison

    def _note(self, statement: Statement) -> None:
        comparison = self._comparison
        match statement:
            case Difference():
                self._sort(statement)
            case Doubt(kind, text, position):
                self._horizon = min(self._horizon, position)
                comparison.doubted |= {kind} if kind else set()
                if kind and self._excuses.allows(kind):
                    self._unrelated = True
                    comparison.not_compared.append(NotCompared("the training", f"{text}; `{kind}` is allowed"))
                    comparison.evidence = f"`{kind}` is allowed" if kind in COMPUTED_KINDS else comparison.evidence
                else:
                    comparison.doubts.append(statement)
            case Remark():
                comparison.remarks.append(statement)
            case Caveat():
                self._take_caveat(statement)
            case NotCompared():
                comparison.not_compared.append(statement)
            case Need():
                comparison.needs.append(statement)
            case Distance(figure):
                comparison.distance = figure
            case Tolerance(figure):
                comparison.tolerance = figure
            case Gap(kind):
                if kind not in comparison.gaps or not comparison.gaps[kind].differs:
                    comparison.gaps[kind] = statement
            case Agreement(text):
                comparison.evidence = text
            case Compared(kind):
                comparison.compared.add(kind)
            case Profile():
                comparison.profiles.append(statement)

    def _take_caveat(self, caveat: Caveat) -> None:
        comparison = self._comparison
        if caveat.text not in [earlier.text for earlier in comparison.caveats]:
            comparison.caveats.append(caveat)
        if caveat.position < self._horizon:
            self._horizon = caveat.position
            comparison.evidence = comparison.evidence or "it starts from the saved weights, with the same settings"
            later = f"the training from step {caveat.position.step} on"
            comparison.not_compared.append(NotCompared(later, "the resumed run has other samples or random numbers"))

    def _sort(self, difference: Difference) -> None:
        comparison, is_computed = self._comparison, difference.kind in COMPUTED_KINDS
        self._horizon = min(self._horizon, difference.position)
        self._unrelated |= difference.kind in ("start", "data")
        if checks := self._excuses.fixed(difference):
            comparison.fixed.append((difference, checks))
            comparison.evidence = "the two agree up to the fix" if is_computed else comparison.evidence
        elif self._excuses.allows(difference.kind, difference.name):
            comparison.allowed.append(difference)
            comparison.evidence = "the two agree up to what is allowed" if is_computed else comparison.evidence
        elif is_computed and self._excuses.fixes and difference.step > self._first_step:
            checks = [fix.check for fix in self._excuses.fixes]
            comparison.doubted.add(difference.kind)
            text = f"{difference.text}; that may follow from the fix of {' and '.join(checks)}, or not"
            comparison.doubts.append(Doubt(difference.kind, text, difference.position))
        else:
            comparison.differences.append(difference)

    def _hold_to_gate(self, gate: float) -> None:
        """What follows from an allowed difference can't be held to the noise, so it is held to the gate."""
        comparison = self._comparison
        if self._unrelated:
            comparison.not_compared.append(
                NotCompared("what follows", "the two runs have different weights or different data")
            )
        elif not (comparison.differences or comparison.fixed):
            first = min(comparison.allowed, key=lambda difference: difference.position)
            for excess in series.beyond_gate(self._old, self._new, gate, self._excuses)[:1]:
                comparison.differences.append(replace(excess, text=f"after the allowed `{first.kind}`, {excess.text}"))
