"""A row's checks: combined over its ranks, completed with those that didn't run, and summed up as its status."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from zeromatrix.base.text import one_line
from zeromatrix.kinds.suite import NOW_PASSES
from zeromatrix.matrix.schema import KnownFailure
from zeromatrix.model.records import Check, Result, Status
from zeromatrix.protocol.blame import NOT_THE_STACK
from zeromatrix.protocol.checks import CHECKS, RAN_BEFORE, CheckCause, Outcome, worst

if TYPE_CHECKING:
    from zeromatrix.probing.supervise import Ending

WORST_FIRST = ("failed", "error", "xfailed", "warning", "skipped", "passed")
# A check's own phase is for a wrong figure.
CRASH_PHASE = "train"
# A row of which none of these has judged anything has not shown that it trains.
OF_THE_TRAINING = ("numerics", "gradients", "update")


def read(workload: str, names: Sequence[str], ending: "Ending") -> list[Check]:
    """A check counts once every rank has answered. Whatever ended the job is the answer to the first that hasn't."""
    answered = [name for name in names if all(name in state.checks for state in ending.states)]
    combined = [_combined(workload, name, [state.checks[name] for state in ending.states]) for name in answered]
    left = sorted((name for name in names if name not in answered), key=lambda name: not CHECKS[name].needs_engine)
    if ending.status == "passed" or not any(state.item for state in ending.states):
        return combined
    stopped = Outcome(ending.status, detail=ending.error, crashed=True)
    if left:
        return [*combined, _combined(workload, left[0], [stopped])]
    return [
        *combined[:-1],
        _combined(workload, answered[-1], [*(state.checks[answered[-1]] for state in ending.states), stopped]),
    ]


def over_ranks(outcomes: Sequence[Outcome]) -> Outcome:
    """The worst. A crash that is the machine's fault is `error`."""
    outcome = worst(list(outcomes))
    return replace(outcome, status="error") if outcome.crashed and NOT_THE_STACK.search(outcome.detail) else outcome


def _combined(workload: str, name: str, outcomes: Sequence[Outcome]) -> Check:
    outcome = over_ranks(outcomes)
    phase = CHECKS[name].phase if outcome.status == "failed" and not outcome.crashed else CRASH_PHASE
    return Check(
        workload=workload,
        name=name,
        status=outcome.status,
        figure=outcome.figure and float(f"{outcome.figure:.6g}"),
        limit=outcome.limit,
        detail=one_line(outcome.detail),
        phase=phase if outcome.status in ("failed", "error") else "",
        version=CHECKS[name].version,
        cause=outcome.cause,
        picture=outcome.picture,
    )


def completed(result: Result, applying: Mapping[str, bool]) -> list[Check]:
    """One for each check that applies; `applying` says whether it is on. A stored failure is never dropped."""
    stored = {check.name: check for check in result.checks}
    row, checks = result.row, []
    for name, on in applying.items():
        check = stored.pop(name, None)
        if check and (check.status != "passed" or _still_holds(check)):
            checks.append(check)
            continue
        cause: CheckCause = ""
        if not on:
            why, cause = "turned off in matrix.yaml", "turned off"
        elif check:
            why = "the check has changed since this row ran; run it again"
        elif row.status == "passed" or (row.optimizer_steps is None and row.weight_error is not None):
            why = RAN_BEFORE
        else:
            why = "the run stopped before it"
        skipped = Check(workload=row.workload, name=name, status="skipped", detail=why, version=CHECKS[name].version)
        checks.append(skipped.changed(cause=cause))
    return [*checks, *stored.values()]


def _still_holds(passed: Check) -> bool:
    spec = CHECKS[passed.name]
    is_within = passed.figure is not None and passed.figure <= spec.older_passes_hold_to
    return passed.version == spec.version or (passed.version < spec.version and is_within)


def why_unaudited(result: Result) -> str:
    """Empty if its steps were judged, or the user has turned that off. A module's `numerics` shows as much."""
    by_name = {check.name: check for check in result.checks}
    if "numerics" in by_name and by_name["numerics"].status != "skipped":
        return ""
    for name in ("gradients", "update"):
        check = by_name.get(name)
        # An optimizer that the probe doesn't know has its updates held to the other run's instead.
        if check is None or (check.status == "skipped" and check.cause not in ("turned off", "unknown rule")):
            why = check.detail if check else "it didn't run"
            return f"`{name}` was skipped: {why}; to go without, set `checks: {{{name}: false}}` in matrix.yaml"
    return ""


def unless_unjudged(result: Result) -> Result:
    """A row that passed only because its training could not be checked is `error`."""
    of_training = [check for check in result.checks if check.name in OF_THE_TRAINING]
    due = [check for check in of_training if check.cause != "turned off"]
    is_format_1 = result.row.optimizer_steps is None
    if (
        result.row.status != "passed"
        or is_format_1
        or not due
        or any(check.status != "skipped" for check in of_training)
    ):
        return result
    off = ", ".join(f"{check.name}: false" for check in due)
    error = f"it ran, but its training was not checked: {due[0].detail}; to go without, set `checks: {{{off}}}`"
    return result.with_row(status="error", phase="numerics", error=one_line(error))


def judged(result: Result, listed: Sequence[KnownFailure]) -> tuple[Result, list[str]]:
    """Gives the row the status of its worst check, and notes on the known failures that are `listed` for it."""
    expected: list[KnownFailure] = []

    def status(measured: Status, check: str, error: str) -> Status:
        if measured not in ("failed", "xfailed"):
            return measured
        matching = [entry for entry in listed if entry.check in (None, check) and entry.expects(error)]
        expected.extend(matching[:1])
        return "xfailed" if matching else "failed"

    def with_status(check: Check) -> Check:
        if check.status != "warning" and check.cause != "warning":
            return check.changed(status=status(check.status, check.name, check.detail))
        is_accepted = status("failed", check.name, check.detail) == "xfailed"
        return check.changed(status="passed" if is_accepted else "warning")

    row = result.row
    checks = list(map(with_status, result.checks))
    deciding = min(checks, key=lambda check: WORST_FIRST.index(check.status), default=None)
    if deciding and deciding.status in ("failed", "error", "xfailed"):
        row = row.changed(status=deciding.status, phase=deciding.phase, error=deciding.detail)
    else:  # it passed, or stopped before its checks
        row = row.changed(status=status(row.status, "", row.error))
    # A stored row keeps the columns that it was stored with.
    unanswered = [check.name for check in checks if check.is_unanswered and check.cause != "added later"]
    row = row.changed(not_checked=" ".join(unanswered))

    notes = list(dict.fromkeys(f"known failure: {one_line(entry.reason)}" for entry in expected))
    passed = {check.name for check in checks if check.status == "passed"}
    for entry in (entry for entry in listed if entry not in expected):
        if entry.check in passed or (row.status == "passed" and not entry.check):
            notes.append(f"{entry.check or ''} {NOW_PASSES} ({one_line(entry.reason)})".lstrip())
        elif row.status == "failed" and entry.error:
            notes.append(f"not the known failure, which expects {entry.error!r}")
    return unless_unjudged(result._replace(row=row, checks=checks)), notes
