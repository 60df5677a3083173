"""How one trial ended."""

from __future__ import annotations

from dataclasses import dataclass

PASSED, FAILED, ERROR, UNSUPPORTED = "passed", "failed", "error", "unsupported"
# Symptoms of a trial that took its process with it.
CRASH, HANG = "crash", "hang"


@dataclass(frozen=True)
class Outcome:
    status: str
    # Equal for trials that went wrong in the same way: what was off, or where an exception was raised.
    symptom: str = ""
    error: str = ""
    figure: float | None = None
    raised: bool = False

    def is_like(self, other: Outcome) -> bool:
        return (self.status, self.symptom) == (other.status, other.symptom)
