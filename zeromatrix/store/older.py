"""Converts older formats as they are read. Only this module may read a stored sentence to learn what it means."""

import re

from zeromatrix.model.reasons import Reason
from zeromatrix.model.records import PARITY, Check, Item, Result, Row
from zeromatrix.protocol.checks import RAN_BEFORE, CheckCause

CHECK_CAUSES: dict[str, CheckCause] = {
    "turned off in matrix.yaml": "turned off",
    "doesn't know the rule of": "unknown rule",
    "the scheduler gives a wrong learning rate": "wrong schedule",
    ", the 16-bit copy of ": "stale copy",
}
CHECKS_SINCE_FORMAT_4 = ("targets", "attention", "trained", "sampling", "mode", "generation")
# An axis that applied and gave no result was stored as skipped.
WITHOUT_RESULT = re.compile(
    r"\{micro_batch\}|\{stage\}|doesn't run on (one rank|the CPU)|`partition_dim`|by other means|at least two steps"
)


def row_of_format_1(stored: Row) -> Row:
    """It named a trial's base only in its stack."""
    measured = [note for note in stored.note.split("; ") if note and "known failure" not in note]
    return stored.changed(
        kind=stored.workload if stored.key.is_suite else "module",
        base_stack=stored.stack.partition("+")[0] if stored.trial else "",
        nodes=1,
        remarks="; ".join(measured),
    )


def _checks_of_format_1(stored: Row) -> list[Check]:
    if stored.weight_error is None:
        return []
    return [
        Check(
            workload=stored.workload,
            name="numerics",
            status=stored.status,
            figure=stored.weight_error,
            detail=stored.error,
            phase=stored.phase,
        )
    ]


def result(stored: Result, stated_format: int) -> Result:
    """For formats 1 to 3, which had no typed causes."""
    checks = _checks_of_format_1(stored.row) if stated_format == 1 else stored.checks
    items = list(map(_axis, stored.items)) if stored.row.key.suite == PARITY else stored.items
    lacking = [
        Check(workload=stored.row.workload, name=name, status="skipped", detail=RAN_BEFORE, cause="added later")
        for name in (CHECKS_SINCE_FORMAT_4 if stored.row.kind == "script" else ())
    ]
    return stored._replace(checks=[*map(_with_cause, checks), *lacking], items=items)


def _with_cause(check: Check) -> Check:
    return check.changed(cause=next((cause for words, cause in CHECK_CAUSES.items() if words in check.detail), ""))


def _axis(item: Item) -> Item:
    if item.status == "skipped" and WITHOUT_RESULT.search(item.error):
        return item.changed(status="error", cause=Reason.NO_RESULT.value)
    return item
