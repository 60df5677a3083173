"""The CSV files of a results folder."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

from zeromatrix.kinds import KINDS, kind_of
from zeromatrix.model.csv_text import csv_field
from zeromatrix.model.records import ROW_COLUMNS, Key, Step
from zeromatrix.store.merge import Merged

SUITE_COLUMNS = ["accelerator", "stack", "suite", "status", "phase", "error", "torch", "deepspeed", "ipex"]
SUITE_COLUMNS += ["seconds", "run", "started", "definition", "note", "trial", "ranks", "nodes"]
BREAK_COLUMNS = [*Key._fields, "kind", "owner", "file", "function", "line", "count", "reason"]
BREAK_COLUMNS += ["hint", "dynamo_id", "library", "called_from"]
STEP_COLUMNS = [*Key._fields, *(name for name in Step.model_fields if name not in ("workload", "held_mb"))]
CHECK_COLUMNS = [*Key._fields, "check", "status", "figure", "limit", "detail"]


def _csv(columns: Sequence[str], records: Iterable[Mapping[str, Any]]) -> str:
    import pandas as pd  # slow to import, and needed only here

    fields = [list(map(csv_field, values)) for values in map(itemgetter(*columns), records)]
    return pd.DataFrame(fields, columns=list(columns), dtype=object).to_csv(index=False, lineterminator="\n")


def _parts(merged: Merged, field: str) -> Iterator[dict[str, Any]]:
    """The records in that field of every result, each with its row's key."""
    for key, result in merged.results.items():
        named = key._asdict()
        yield from (named | vars(part) for part in getattr(result, field))


def render(merged: Merged) -> dict[str, str]:
    files = {
        "matrix.csv": _csv(ROW_COLUMNS, (vars(row) for row in merged.rows if not row.key.is_suite)),
        "suites.csv": _csv(
            SUITE_COLUMNS, ({**vars(row), "suite": row.workload} for row in merged.rows if row.key.is_suite)
        ),
        "breaks.csv": _csv(BREAK_COLUMNS, _parts(merged, "breaks")),
        "steps.csv": _csv(STEP_COLUMNS, _parts(merged, "steps")),
        "checks.csv": _csv(CHECK_COLUMNS, ({**check, "check": check["name"]} for check in _parts(merged, "checks"))),
    }
    for kind in KINDS.values():
        if table := kind.item_table:
            items = [
                {**key._asdict(), **{column: getattr(item, field) for column, field in table.columns.items()}}
                for key, result in merged.results.items()
                if kind_of(result.row) is kind
                for item in result.items
            ]
            files[table.file] = _csv(["accelerator", "stack", *table.columns], items)
    return files
