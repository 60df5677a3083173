"""One variant's verdict on an axis, and the axis's result."""

from dataclasses import dataclass, replace
from typing import Literal

from zeromatrix.axes.axis import Variant
from zeromatrix.comparison.compare import Comparison
from zeromatrix.comparison.statements import Difference
from zeromatrix.model.reasons import Reason
from zeromatrix.protocol.changes import NO_CHANGES, Changes
from zeromatrix.verdict.verdict import Verdict


@dataclass(frozen=True)
class Attempt:
    variant: Variant
    verdict: Verdict
    # Opens a sentence on the user's run.
    lead: str
    # Why a difference is the fault of the user's run; empty if nothing says so.
    why_odd: str
    remarks: tuple[str, ...] = ()
    # An earlier attempt that differed, with the other axis that should show that difference.
    passed_on: "tuple[str, Attempt] | None" = None

    @property
    def is_unsure(self) -> bool:
        return self.verdict.outcome == "no-go" and bool(self.variant.why_unsure)

    @property
    def outcome(self) -> str:
        return "could-not-tell" if self.is_unsure else self.verdict.outcome

    @property
    def reason(self) -> Reason | None:
        if self.is_unsure:
            return Reason.INCONCLUSIVE
        if self.outcome == "go":
            return Reason.WARNING if self.verdict.warnings else None
        return self.verdict.ranked[0].reason

    @property
    def difference(self) -> Difference | None:
        return self.verdict.ranked[0].difference if self.outcome == "no-go" else None

    def remarking(self, text: str) -> "Attempt":
        return replace(self, remarks=(*self.remarks, text))


@dataclass(frozen=True)
class AxisResult:
    status: Literal["passed", "warning", "failed", "error", "skipped"]
    detail: str
    reason: Reason | None = None
    difference: Difference | None = None
    # The variant that decided.
    against: Changes = NO_CHANGES
    # For the answer's pictures, with the names of its two runs.
    comparison: Comparison | None = None
    sides: tuple[str, str] = ("", "")
    # Which of the two is wrong, if they differ.
    at_fault: str = ""
