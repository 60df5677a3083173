"""Records as CSV text, safe to open in a spreadsheet."""

import csv
import functools
import io
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, TypeVar

from pydantic import TypeAdapter

from zeromatrix.base.text import from_spreadsheet, to_spreadsheet
from zeromatrix.model.records import Record

R = TypeVar("R", bound=Record)


@functools.lru_cache(1 << 12, typed=True)  # most of a large table repeats a few values
def csv_field(value: object) -> str:
    if isinstance(value, str):
        return to_spreadsheet(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        text = f"{value + 0.0:.12g}"  # the cache takes -0.0 for 0.0, so both are written alike
        return text if text.replace(".", "").isdecimal() else f"{Decimal(text):f}"  # never with an exponent
    return "" if value is None else to_spreadsheet(str(value))


def to_csv(columns: Sequence[str], records: Iterable[Mapping[str, object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([csv_field(record.get(column)) for column in columns] for record in records)
    return text.getvalue()


@functools.cache
def _list_of(kind: type[Record]) -> TypeAdapter[list[Any]]:
    return TypeAdapter(list[kind])  # type: ignore[valid-type]


def from_csv(kind: type[R], text: str) -> list[R]:
    columns, *lines = filter(None, csv.reader(io.StringIO(text, newline="")))
    if "'" in text:
        lines = [list(map(from_spreadsheet, line)) for line in lines]
    fields = [{name: value for name, value in zip(columns, line, strict=True) if value} for line in lines]
    return _list_of(kind).validate_python(fields)
