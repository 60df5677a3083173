"""The rules on a row's own status: what fails now, what failed before, and whether that is the same fault."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from zeromatrix.model.reasons import Reason
from zeromatrix.model.records import Key
from zeromatrix.protocol.checks import CHECKS
from zeromatrix.verdict.facts import Facts, Finding, Part

FAILING = ("failed", "xfailed")


class Failure(NamedTuple):
    phase: str
    # Empty where the run stopped before its checks.
    check: str
    error: str

    @property
    def symptom(self) -> tuple[str, ...]:
        """A suite that ran to its end has its symptoms in its items."""
        if not self.phase:
            return ()
        if self.phase in ("numerics", "checkpoint") or self.check == "leak":  # a wrong figure, whatever its size
            return ("failed", self.phase, self.check)
        # Line numbers, sizes and versions differ between releases with the same fault.
        text = re.sub(r"\(?/\S+|0x[0-9a-f]+|[\d.]*\d", "", self.error.removeprefix("rank "))
        return ("failed", self.phase, text.lstrip(": "))


def part_of(check: str) -> Part:
    return "checkpoints" if check in CHECKS and CHECKS[check].phase == "checkpoint" else "training"


def _failures(facts: Facts) -> list[Failure]:
    """The row's own first, and then that of each further check."""
    row = facts.row
    if row.status not in FAILING:
        return []
    names = [name for name, status in facts.checks.items() if status == row.status]
    others = [check for check in (facts.detail.checks if facts.detail else ()) if check.name in names[1:]]
    first = Failure(row.phase, "".join(names[:1]), row.error)
    return [first, *(Failure(other.phase, other.name, other.detail) for other in others)]


def findings(key: Key, old: Facts | None, new: Facts, old_name: str) -> Iterator[Finding]:
    before = old.row.status if old else None
    earlier = _failures(old) if old else []
    if new.row.status == "failed" or (new.row.status == "xfailed" and before == "passed"):
        for number, failure in enumerate(_failures(new)):
            already_there = bool(failure.symptom) and failure.symptom in [
                before_failure.symptom for before_failure in earlier
            ]
            how = {"passed": "newly fails", "failed": "still fails"}.get(before or "", "fails")
            text = "also fails" if number else how
            if failure.check:
                text += f" the `{failure.check}` check"
            elif failure.phase:
                text += f" in {failure.phase}"
            text += f", a fault that is already there in {old_name}" if already_there else ""
            yield Finding(
                "no-go",
                key,
                f"{text}: {failure.error}",
                failure.symptom,
                part=part_of(failure.check),
                already_there=already_there,
                check=failure.check,
                reason=Reason.FAILS,
            )
    elif old and new.row.status == "xfailed":
        yield Finding("change", key, f"a known failure: {new.row.error}", part=part_of(_failures(new)[0].check))
    elif earlier and new.row.status == "passed":
        error = earlier[0].error
        yield Finding("gain", key, f"fixed{f'; before: {error}' if error else ''}", part=part_of(earlier[0].check))


def _warnings(side: Facts | None) -> dict[str, str]:
    """Each check's or axis's detail, by its name."""
    if not (side and side.detail):
        return {}
    of_checks = {check.name: check.detail for check in side.detail.checks if check.status == "warning"}
    return of_checks | {item.name: item.error for item in side.detail.items if item.status == "warning"}


def warnings(key: Key, old: Facts | None, new: Facts, old_name: str) -> Iterator[Finding]:
    for name, detail in _warnings(new).items():
        already_there = name in _warnings(old)
        text = f"`{name}` warns{f', as in {old_name}' if already_there else ''}: {detail}"
        yield Finding("warning", key, text, already_there=already_there, reason=Reason.WARNING)
