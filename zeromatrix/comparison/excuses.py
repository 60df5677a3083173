"""What may excuse a difference: the user's word, or a fix that a check has verified."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from zeromatrix.comparison.statements import Difference, Link
from zeromatrix.model.differences import COMPUTED_KINDS, DifferenceKind, allows
from zeromatrix.model.records import Check, Result

# The first link of a step that each check can find wrong.
MEASURED_LINKS = {
    "numerics": Link.FORWARD,
    "attention": Link.FORWARD,
    "targets": Link.LOSS,
    "trained": Link.AUTOGRAD_GRAD,
    "settings": Link.AUTOGRAD_GRAD,
    "gradients": Link.OPTIMIZER_GRAD,
    "update": Link.UPDATE,
    "replicas": Link.UPDATE,
}


class Fix(NamedTuple):
    """A check of the training, or an axis of parity, that OLD fails and NEW passes."""

    check: str
    link: Link
    of_the_schedule: bool = False
    of_the_start: bool = False
    of_the_data: bool = False

    def explains(self, difference: Difference) -> bool:
        if self.of_the_schedule:
            return difference.kind == "schedule" or (difference.kind, difference.name) == ("settings", "lr")
        if difference.kind == "data":
            return self.of_the_data
        if difference.kind == "start":
            return self.of_the_start
        return difference.kind in COMPUTED_KINDS and difference.position.link >= self.link


def verified_fixes(old: Result, new: Result) -> list[Fix]:
    """A NEW with a fault of its own has verified nothing."""
    was, now = ({check.name: check for check in side.checks if _shows_wrong_training(check)} for side in (old, new))
    passed = {check.name for check in new.checks if check.status == "passed"}
    return [] if now.keys() - was.keys() else [_fix(check) for name, check in was.items() if name in passed]


def _shows_wrong_training(check: Check) -> bool:
    return check.status in ("failed", "xfailed") and check.phase == "numerics" and check.name in MEASURED_LINKS


def _fix(check: Check) -> Fix:
    if check.cause == "wrong schedule":
        return Fix(check.name, Link.UPDATE, of_the_schedule=True)
    if check.cause == "stale copy":
        return Fix(check.name, Link.UPDATE)
    # Labels and masks are inputs of the model, so their fix shows as other data.
    return Fix(check.name, MEASURED_LINKS[check.name], of_the_data=check.name in ("targets", "attention"))


@dataclass(frozen=True)
class Excuses:
    allowed: Sequence[str] = ()
    fixes: Sequence[Fix] = ()
    # How far what follows from an allowed difference may go; None allows every computed difference.
    gate: float | None = 0.1

    @classmethod
    def of(cls, allowed: Sequence[str], gate: float | Literal["off"], fixes: Sequence[Fix] = ()) -> "Excuses":
        return cls(allowed, fixes, None if gate == "off" else gate)

    def allows(self, kind: DifferenceKind, name: str = "") -> bool:
        is_ungated = self.gate is None and kind in COMPUTED_KINDS
        return is_ungated or any(allows(allowance, kind, name) for allowance in self.allowed)

    def fixed(self, difference: Difference) -> list[str]:
        """The checks whose fix explains it."""
        return [fix.check for fix in self.fixes if fix.explains(difference)]
