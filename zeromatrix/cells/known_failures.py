"""Applies matrix.yaml's known failures to a result, and derives a suite's status from its items."""

import re
from collections import Counter
from collections.abc import Sequence

from zeromatrix.base.text import counted, one_line
from zeromatrix.matrix.schema import KnownFailure
from zeromatrix.model.records import Item, Result, Row
from zeromatrix.tasks.stack import Stack

NOW_PASSES = "passes, but is listed as a known failure"


def judged(result: Result, stack: Stack) -> Result:
    """Starts from what was measured, so that editing the list needs no new run."""
    name = (stack.base or stack).name
    known = [entry for entry in stack.settings.known_failures or [] if entry.stack in (None, name)]
    row = result.row
    notes = [note for note in row.note.split("; ") if note and "known failure" not in note]
    if row.stage is None:
        items = [_item(item, known, notes) for item in result.items]
        row = _from_items(row, items) if items and not row.phase else row
        return Result(row.changed(note="; ".join(notes)), (), items)
    listed = [
        entry
        for entry in known
        if not (entry.test or entry.op)
        and entry.workload in (None, row.workload)
        and (entry.stage is None or row.stage in entry.stage)
    ]
    if row.status in ("failed", "xfailed"):
        expected = next((entry for entry in listed if entry.error in row.error), None)
        row = row.changed(status="xfailed" if expected else "failed")
        if expected:
            notes.append(f"known failure: {_reason(expected)}")
        elif listed:
            notes.append(f"not the known failure, which expects {listed[0].error!r}".replace("; ", ", "))
    elif row.status == "passed" and listed:
        notes.append(f"{NOW_PASSES} ({_reason(listed[0])})")
    return result._replace(row=row.changed(note="; ".join(notes)))


def _reason(entry: KnownFailure) -> str:
    return one_line(entry.reason).replace("; ", ", ")


def _names(pattern: str | None, name: str) -> bool:
    """Only `*` is special: test ids are full of brackets."""
    return pattern is not None and re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), name) is not None


def _item(item: Item, known: Sequence[KnownFailure], notes: list[str]) -> Item:
    if item.workload == "unit":
        spellings = (item.name, item.name.removeprefix("unit/"), f"tests/{item.name}")
        listed = [entry for entry in known if any(_names(entry.test, name) for name in spellings)]
    else:
        listed = [entry for entry in known if _names(entry.op, item.name)]
    if item.status in ("failed", "xfailed"):
        expected = any(entry.error in item.error for entry in listed)
        return item.model_copy(update={"status": "xfailed" if expected else "failed"})
    if listed and item.status in ("passed", "built"):
        notes.append(f"{item.name} {NOW_PASSES}")
    return item


def _from_items(row: Row, items: Sequence[Item]) -> Row:
    for status in ("failed", "error"):
        if bad := [item for item in items if item.status == status]:
            more = f" (and {len(bad) - 1} more)" if len(bad) > 1 else ""
            return row.changed(status=status, error=one_line(f"{bad[0].name}: {bad[0].error}") + more)
    statuses = {item.status for item in items}
    if statuses & {"passed", "built"}:
        return row.changed(status="passed", error="")
    if "xfailed" in statuses:
        return row.changed(status="xfailed", error="only known failures ran")
    noun = "test" if row.workload == "unit" else "op"
    return row.changed(status="error", error=f"nothing was proved: {tally(items)} of {counted(len(items), noun)}")


def tally(items: Sequence[Item]) -> str:
    counts: Counter[str] = Counter(item.status for item in items)
    order = ("failed", "error", "passed", "built", "xfailed", "skipped", "incompatible")
    return ", ".join(f"{counts[status]} {status}" for status in order if counts[status])
