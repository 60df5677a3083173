"""What the features suite reports."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

# The symptoms of a trial that took its processes with it.
CRASH, HANG = "crash", "hang"
FEATURES_REPORT = "features.json"


@dataclass(frozen=True)
class Trial:
    """How one small training of the features suite ended."""

    status: Literal["passed", "failed", "error", "unsupported"]
    # Equal for trials that went wrong in the same way: what was off, or where an exception was raised.
    symptom: str = ""
    error: str = ""
    figure: float | None = None
    raised: bool = False

    def is_like(self, other: Trial) -> bool:
        return (self.status, self.symptom) == (other.status, other.symptom)


@dataclass(frozen=True)
class CaseLine:
    name: str
    status: str
    cause: str
    figure: float | None
    error: str
    # On the smallest case of each cause.
    script: str


@dataclass(frozen=True)
class FeaturesReport:
    cases: list[CaseLine]
    # The pairs of values that the stack offers, and those of them that no passed case holds.
    pairs: int
    unproven: int
