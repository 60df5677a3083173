"""The table of checks, and what a rank answers to one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from zeromatrix.protocol.stages import DDP, FSDP2, Stage


@dataclass(frozen=True)
class CheckSpec:
    """A check's code is the file of its name in checks/."""

    # Raise it when the check judges differently: its older passes then show as not checked.
    version: int
    # The phase of a row that fails it.
    phase: str
    kinds: tuple[str, ...] = ("module", "script")
    # If not, it runs after the measured engine has been freed.
    needs_engine: bool = True
    # It trains again or writes a checkpoint, where the others only watch the measured steps.
    is_slow: bool = False
    # A pass of an older version stands if its figure is no higher than this.
    older_passes_hold_to: float = -1.0
    # The engines that have nothing for it to check.
    not_for: tuple[Stage, ...] = ()


# The first that fails gives the row its error.
CHECKS = {
    "numerics": CheckSpec(1, "numerics", kinds=("module",), needs_engine=False, is_slow=True),
    "gradients": CheckSpec(2, "numerics", older_passes_hold_to=0.05),
    "update": CheckSpec(1, "numerics"),
    "replicas": CheckSpec(1, "numerics"),
    "settings": CheckSpec(1, "numerics", kinds=("script",), needs_engine=False, is_slow=True, not_for=(DDP, FSDP2)),
    "leak": CheckSpec(1, "train"),
    "export": CheckSpec(1, "checkpoint", is_slow=True, not_for=(DDP,)),
    # These call the model again, which must not count as memory that it holds.
    "targets": CheckSpec(1, "numerics", kinds=("script",)),
    "attention": CheckSpec(1, "numerics", kinds=("script",)),
    "trained": CheckSpec(1, "numerics", kinds=("script",)),
    "sampling": CheckSpec(1, "numerics", kinds=("script",)),
    "mode": CheckSpec(1, "numerics", kinds=("script",)),
    "generation": CheckSpec(1, "numerics", kinds=("script",)),
    "resume": CheckSpec(1, "checkpoint", is_slow=True),  # last, as it ends the measured engine
}
# It takes a run of its own, so `parity` and `upgrade` have it, and a row of the matrix doesn't.
ENDING = "ending"
CHECK_NAMES = (*CHECKS, ENDING)
SLOW_CHECKS = frozenset(name for name, spec in CHECKS.items() if spec.is_slow)
# They judge each step as it is taken, at almost no cost.
AUDIT_CHECKS = frozenset({"gradients", "update", "replicas"})

# A check's detail is for people. This is for the rules.
CheckCause = Literal[
    "", "turned off", "does not apply", "added later", "warning", "unknown rule", "wrong schedule", "stale copy"
]

RAN_BEFORE = "this row ran before there was such a check; run it again"

# They are reported as checks are, but are no part of a row's status.
LEFT_CHECKPOINT, TAKEN_CHECKPOINT = "the checkpoint for the next stack", "the last stack's checkpoint"


def checks_for(kind: str, stage: Stage | None) -> list[str]:
    return [name for name, spec in CHECKS.items() if kind in spec.kinds and stage not in spec.not_for]


@dataclass(frozen=True)
class Outcome:
    """One rank's answer to one check."""

    status: Literal["passed", "warning", "failed", "error", "skipped"]
    figure: float | None = None
    limit: float | None = None
    detail: str = ""
    # It ended in an exception, not in a figure.
    crashed: bool = False
    cause: CheckCause = ""
    # Lines of text that draw what is wrong.
    picture: str = ""


def worst(outcomes: list[Outcome]) -> Outcome:
    """A check that applies to one engine or rank applies."""
    order = ("failed", "error", "warning", "skipped", "passed")
    applying = [outcome for outcome in outcomes if outcome.cause != "does not apply"] or outcomes
    return min(applying, key=lambda outcome: (order.index(outcome.status), -(outcome.figure or 0)))
