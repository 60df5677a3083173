"""A row's checks: combined over its ranks, completed with those that didn't run, and summed up as its status."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from zeromatrix.base.text import one_line
from zeromatrix.model import protocol
from zeromatrix.model.blame import NOT_THE_STACK
from zeromatrix.model.protocol import CHECKS, Outcome
from zeromatrix.model.records import Check, Result, Row

if TYPE_CHECKING:
    from zeromatrix.probing.supervise import Ending

WORST_FIRST = ("failed", "error", "xfailed", "skipped", "passed")
# A check's own phase is for a wrong figure.
CRASH_PHASE = "train"


def read(workload: str, names: Sequence[str], ending: "Ending") -> list[Check]:
    """A check counts once every rank has answered. Whatever ended the job is the answer to the first that hasn't."""
    answered = [name for name in names if all(name in state.checks for state in ending.states)]
    found = [_combined(workload, name, [state.checks[name] for state in ending.states]) for name in answered]
    left = sorted((name for name in names if name not in answered), key=lambda name: not CHECKS[name].needs_engine)
    if ending.status == "passed" or not any(state.item for state in ending.states):
        return found
    stopped = Outcome(ending.status, detail=ending.error, crashed=True)
    if left:
        return [*found, _combined(workload, left[0], [stopped])]
    return [
        *found[:-1],
        _combined(workload, answered[-1], [*(state.checks[answered[-1]] for state in ending.states), stopped]),
    ]


def _combined(workload: str, name: str, outcomes: Sequence[Outcome]) -> Check:
    worst = protocol.worst(list(outcomes))
    if worst.crashed and NOT_THE_STACK.search(worst.detail):
        worst = replace(worst, status="error")
    phase = CHECKS[name].phase if worst.status == "failed" and not worst.crashed else CRASH_PHASE
    return Check(
        workload=workload,
        name=name,
        status=worst.status,
        figure=worst.figure and float(f"{worst.figure:.6g}"),
        limit=worst.limit,
        detail=one_line(worst.detail),
        phase=phase if worst.status in ("failed", "error") else "",
        version=CHECKS[name].version,
    )


def completed(result: Result, applying: Mapping[str, bool]) -> list[Check]:
    """One for each check that applies; `applying` says whether it is on. A stored failure is never dropped."""
    stored = {check.name: check for check in result.checks}
    row, found = result.row, []
    for name, on in applying.items():
        check = stored.pop(name, None)
        if check and (check.status != "passed" or check.version == CHECKS[name].version):
            found.append(check)
            continue
        if not on:
            why = "turned off in matrix.yaml"
        elif check:
            why = "the check has changed since this row ran; run it again"
        elif row.status == "passed" or (row.optimizer_steps is None and row.weight_error is not None):
            why = "this row ran before there was such a check; run it again"
        else:
            why = "the run stopped before it"
        found.append(
            Check(workload=row.workload, name=name, status="skipped", detail=why, version=CHECKS[name].version)
        )
    return [*found, *stored.values()]


def decide(row: Row, checks: Sequence[Check]) -> Row:
    worst = min(checks, key=lambda check: WORST_FIRST.index(check.status))
    if worst.status in ("passed", "skipped"):
        return row
    return row.changed(status=worst.status, phase=worst.phase, error=worst.detail)
