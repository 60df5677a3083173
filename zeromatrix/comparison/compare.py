"""Holds two runs together, causes before effects, and sorts each difference by what excuses it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from zeromatrix.comparison import series
from zeromatrix.comparison.excuses import Excuses
from zeromatrix.comparison.statements import (
    END,
    Agreement,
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
)
from zeromatrix.comparison.trace import Damaged
from zeromatrix.comparison.traced import TraceBasis
from zeromatrix.model.differences import COMPUTED_KINDS, KINDS, DifferenceKind, Restart, Witness
from zeromatrix.model.records import Result


class Basis(Protocol):
    """What two runs are compared by."""

    def causes(self) -> Iterator[Statement]:
        """The differences that rounding can't make: start, data, settings, schedule and length."""

    def effects(self, horizon: Position) -> Iterator[Statement]:
        """The first computed difference before `horizon`, a doubt, or the agreement that there is none."""


@dataclass
class Comparison:
    # What nothing excuses, the first difference first.
    differences: list[Difference] = field(default_factory=list)
    allowed: list[Difference] = field(default_factory=list)
    # Each with the checks whose fix explains it.
    fixed: list[tuple[Difference, list[str]]] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)
    not_compared: list[NotCompared] = field(default_factory=list)
    needs: list[Need] = field(default_factory=list)
    # Why the losses, gradients and updates count as the same or as excused. Empty unless that was shown.
    evidence: str = ""
    distance: float | None = None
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
    witnesses: Mapping[Witness, Result],
    restart: Restart | None = None,
    split_until: int | None = None,
) -> Comparison:
    """With `restart`, `new` is the resumed run, and is held to the rest of OLD's.

    With `split_until`, the two split their batches differently, and have the same samples up to that step.
    """
    walk = _Walk(old, new, excuses, restart)
    if not (restart or (old.trace and new.trace)):
        return walk.along(series.SeriesBasis(old, new, excuses))
    try:
        return walk.along(TraceBasis(old, new, excuses, witnesses, restart, split_until))
    except Damaged as why:
        return walk.along(_NoBasis(f"a trace can't be used: {why}"))


@dataclass(frozen=True)
class _NoBasis:
    why: str

    def causes(self) -> Iterator[Statement]:
        yield Doubt("start", self.why)

    def effects(self, horizon: Position) -> Iterator[Statement]:
        yield from ()


class _Walk:
    def __init__(self, old: Result, new: Result, excuses: Excuses, restart: Restart | None) -> None:
        self._first_step = 1 + (restart.after_step if restart else 0)
        self._old, self._new, self._excuses = old, new, excuses
        self._found = Comparison(runs=(old, new), resumed_after=self._first_step - 1)
        # What lies at or after it follows from a difference, and says nothing by itself.
        self._horizon = END
        # Whether the two have stopped being about the same thing, as with other weights or data.
        self._unrelated = False

    def along(self, basis: Basis) -> Comparison:
        found, gate = self._found, self._excuses.gate
        for statement in basis.causes():
            self._note(statement)
        if gate is None:
            found.not_compared.append(NotCompared("trajectory", "gates.trajectory is off"))
            found.evidence = "every difference in the loss, the gradients and the updates is allowed"
        elif self._horizon > Position(self._first_step, Link.FORWARD):
            for statement in basis.effects(self._horizon):
                self._note(statement)
        elif not (found.differences or found.doubts or found.needs):
            found.evidence = "everything that was computed follows from a fix or an allowed difference"
        if gate is not None and found.allowed and self._first_step == 1:
            self._hold_to_gate(gate)
        found.differences.sort(key=lambda each: (each.step, KINDS.index(each.kind)))
        return found

    def _note(self, statement: Statement) -> None:
        found = self._found
        match statement:
            case Difference():
                self._sort(statement)
            case Doubt(kind, text, position):
                self._horizon = min(self._horizon, position)
                found.doubted |= {kind} if kind else set()
                if kind and self._excuses.allows(kind):
                    self._unrelated = True
                    found.not_compared.append(NotCompared("the training", f"{text}; `{kind}` is allowed"))
                    found.evidence = f"`{kind}` is allowed" if kind in COMPUTED_KINDS else found.evidence
                else:
                    found.doubts.append(text)
            case Remark():
                found.remarks.append(statement)
            case NotCompared():
                found.not_compared.append(statement)
            case Need():
                found.needs.append(statement)
            case Distance(figure):
                found.distance = figure
            case Gap(kind):
                if kind not in found.gaps or not found.gaps[kind].differs:
                    found.gaps[kind] = statement
            case Agreement(text):
                found.evidence = text
            case Compared(kind):
                found.compared.add(kind)
            case Profile():
                found.profiles.append(statement)

    def _sort(self, difference: Difference) -> None:
        found, is_computed = self._found, difference.kind in COMPUTED_KINDS
        self._horizon = min(self._horizon, difference.position)
        self._unrelated |= difference.kind in ("start", "data")
        if checks := self._excuses.fixed(difference):
            found.fixed.append((difference, checks))
            found.evidence = "the two agree up to the fix" if is_computed else found.evidence
        elif self._excuses.allows(difference.kind, difference.name):
            found.allowed.append(difference)
            found.evidence = "the two agree up to what is allowed" if is_computed else found.evidence
        elif is_computed and self._excuses.fixes and difference.step > self._first_step:
            checks = [fix.check for fix in self._excuses.fixes]
            found.doubted.add(difference.kind)
            found.doubts.append(f"{difference.text}; that may follow from the fix of {' and '.join(checks)}, or not")
        else:
            found.differences.append(difference)

    def _hold_to_gate(self, gate: float) -> None:
        """What follows from an allowed difference can't be held to the noise, so it is held to the gate."""
        found = self._found
        if self._unrelated:
            found.not_compared.append(
                NotCompared("what follows", "the two runs have different weights or different data")
            )
        elif not (found.differences or found.fixed):
            first = min(found.allowed, key=lambda each: each.position)
            for each in series.beyond_gate(self._old, self._new, gate, self._excuses)[:1]:
                found.differences.append(replace(each, text=f"after the allowed `{first.kind}`, {each.text}"))
