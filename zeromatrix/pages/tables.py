"""The CSV files of a results folder."""

from collections.abc import Iterable, Sequence
from operator import attrgetter

from zeromatrix.kinds import KINDS, kind_of
from zeromatrix.model.csv_text import csv_field
from zeromatrix.model.records import PARITY, ROW_COLUMNS, Key, Record, Result, Step
from zeromatrix.store.merge import Merged

PARITY_FILE = "parity.csv"
SUITE_COLUMNS = ["accelerator", "stack", "suite", "status", "phase", "error", "torch", "deepspeed", "ipex"]
SUITE_COLUMNS += ["seconds", "run", "started", "definition", "note", "trial", "ranks", "nodes"]
BREAK_COLUMNS = ["kind", "owner", "file", "function", "line", "count", "reason"]
BREAK_COLUMNS += ["hint", "dynamo_id", "library", "called_from"]
STEP_COLUMNS = [name for name in Step.model_fields if name not in ("workload", "held_mb")]
CHECK_COLUMNS = ["check", "status", "figure", "limit", "detail"]


def _csv(columns: Sequence[str], lines: Iterable[Iterable[object]]) -> str:
    import pandas as pd  # slow to import, and needed only here

    fields = [list(map(csv_field, line)) for line in lines]
    return pd.DataFrame(fields, columns=list(columns), dtype=object).to_csv(index=False, lineterminator="\n")


def _table(columns: Sequence[str], records: Iterable[Record], **renamed: str) -> str:
    return _csv(columns, map(attrgetter(*(renamed.get(name, name) for name in columns)), records))


def _parts(merged: Merged, part: str, columns: Sequence[str], **renamed: str) -> str:
    """The records in that part of every result, each after its row's key."""
    own = attrgetter(*(renamed.get(name, name) for name in columns))
    lines = (key + own(record) for key, result in merged.results.items() for record in getattr(result, part))
    return _csv([*Key._fields, *columns], lines)


def parity(results: Iterable[Result]) -> str:
    lines = (
        (*result.row.key.cell, item.name, item.status, item.error, item.difference)
        for result in results
        if result.row.key.suite == PARITY
        for item in result.items
    )
    return _csv([*Key._fields, "axis", "status", "detail", "first_difference"], lines)


def render(merged: Merged) -> dict[str, str]:
    files = {
        "matrix.csv": _table(ROW_COLUMNS, (row for row in merged.rows if not row.key.is_suite)),
        "suites.csv": _table(SUITE_COLUMNS, (row for row in merged.rows if row.key.is_suite), suite="workload"),
        "breaks.csv": _parts(merged, "breaks", BREAK_COLUMNS),
        "steps.csv": _parts(merged, "steps", STEP_COLUMNS),
        "checks.csv": _parts(merged, "applying_checks", CHECK_COLUMNS, check="name"),
    }
    files[PARITY_FILE] = parity(merged.results.values())
    for kind in KINDS.values():
        if table := kind.item_table:
            items = [
                [*key.stack_id, *(getattr(item, field) for field in table.columns.values())]
                for key, result in merged.results.items()
                if kind_of(result.row) is kind
                for item in result.items
            ]
            files[table.file] = _csv(["accelerator", "stack", *table.columns], items)
    return files
