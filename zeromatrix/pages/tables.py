"""The CSV files of a results folder."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from zeromatrix.model.records import Key, Row, csv_field
from zeromatrix.store.merge import Merged

MATRIX_COLUMNS = [name for name in Row.model_fields if name != "base_definition"]
SUITE_COLUMNS = ["accelerator", "stack", "suite", "status", "phase", "error", "torch", "deepspeed", "ipex"]
SUITE_COLUMNS += ["seconds", "run", "started", "definition", "note", "trial"]
BREAK_COLUMNS = [*Key._fields, "kind", "owner", "file", "function", "line", "count", "reason"]


def _csv(columns: Sequence[str], records: Iterable[Mapping[str, Any]]) -> str:
    import pandas as pd  # slow to import, and needed only here

    fields = [[csv_field(record[column]) for column in columns] for record in records]
    return pd.DataFrame(fields, columns=list(columns), dtype=object).to_csv(index=False, lineterminator="\n")


def cell_records(rows: Iterable[Row]) -> list[dict[str, Any]]:
    return [{name: getattr(row, name) for name in MATRIX_COLUMNS} for row in rows if row.stage is not None]


def suite_records(rows: Iterable[Row]) -> list[dict[str, Any]]:
    suites = [{**vars(row), "suite": row.workload} for row in rows if row.stage is None]
    return [{name: record[name] for name in SUITE_COLUMNS} for record in suites]


def break_records(merged: Merged) -> list[dict[str, Any]]:
    return [{**key._asdict(), **vars(found)} for key, result in merged.results.items() for found in result.breaks]


def render(merged: Merged) -> dict[str, str]:
    files = {
        "matrix.csv": _csv(MATRIX_COLUMNS, cell_records(merged.rows)),
        "breaks.csv": _csv(BREAK_COLUMNS, break_records(merged)),
        "suites.csv": _csv(SUITE_COLUMNS, suite_records(merged.rows)),
    }
    for file, suite, noun, more in (
        ("tests.csv", "unit", "test", ["seconds"]),
        ("ops.csv", "ops", "op", []),
        ("hipify.csv", "hipify", "file", []),
    ):
        items = [
            {**key._asdict(), **vars(item), noun: item.name}
            for key, result in merged.results.items()
            for item in result.items
            if item.workload == suite
        ]
        files[file] = _csv(["accelerator", "stack", noun, "status", "error", *more], items)
    return files
