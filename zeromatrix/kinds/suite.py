"""What the suites share: one task on a stack, whose status follows from its items."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import ClassVar

from zeromatrix.base.text import counted, one_line
from zeromatrix.kinds.runnable import RunnableTask
from zeromatrix.matrix.load import Matrix
from zeromatrix.matrix.schema import KnownFailure
from zeromatrix.model.reasons import Reason
from zeromatrix.model.records import Item, Result, Row
from zeromatrix.tasks.task import Session, noted

NOW_PASSES = "passes, but is listed as a known failure"


class Suite(RunnableTask):
    noun: ClassVar[str]

    @classmethod
    def tasks(cls, matrix: Matrix, session: Session, workloads: Sequence[str]) -> Sequence[RunnableTask]:
        return [cls(matrix, session, cls.kind)] if session.suite == cls.kind else []

    def concerns(self, entry: KnownFailure, item: Item) -> bool:
        return matches(entry.op, item.name)

    def judged(self, result: Result) -> Result:
        items, notes, known = [], [], self.known_failures
        for item in result.items:
            listed = [entry for entry in known if self.concerns(entry, item)]
            if item.status in ("failed", "xfailed"):
                item = item.changed(
                    status="xfailed" if any(entry.expects(item.error) for entry in listed) else "failed"
                )
            elif item.cause == Reason.WARNING:
                accepted = [entry for entry in listed if entry.expects(item.error)]
                item = item.changed(status="passed" if accepted else "warning")
                notes += [f"known failure: {one_line(entry.reason)}" for entry in accepted[:1]]
            elif listed and item.status in ("passed", "built"):
                notes.append(f"{item.name} {NOW_PASSES}")
            items.append(item)
        row = self._from_items(result.row, items) if items and not result.row.phase else result.row
        return noted(result._replace(row=row, items=items), notes)

    def _from_items(self, row: Row, items: Sequence[Item]) -> Row:
        for status in ("failed", "error"):
            if bad := [item for item in items if item.status == status]:
                more = f" (and {len(bad) - 1} more)" if len(bad) > 1 else ""
                return row.changed(status=status, error=one_line(f"{bad[0].name}: {bad[0].error}") + more)
        statuses = {item.status for item in items}
        if statuses & {"passed", "warning", "built"}:
            return row.changed(status="passed", error="")
        if "xfailed" in statuses:
            return row.changed(status="xfailed", error="only known failures ran")
        return row.changed(
            status="error", error=f"nothing was proved: {_tally(items)} of {counted(len(items), self.noun)}"
        )

    @classmethod
    def summary(cls, result: Result) -> str:
        return _tally(result.items)


def matches(pattern: str | None, name: str) -> bool:
    """Only `*` is special: test ids are full of brackets."""
    return pattern is not None and re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), name) is not None


def _tally(items: Sequence[Item]) -> str:
    counts: Counter[str] = Counter(item.status for item in items)
    order = ("failed", "error", "warning", "passed", "built", "xfailed", "skipped", "incompatible", "unsupported")
    return ", ".join(f"{counts[status]} {status}" for status in order if counts[status])
