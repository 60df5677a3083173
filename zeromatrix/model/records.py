"""The rows that are stored, merged and judged, and their CSV form."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict

from zeromatrix.base.errors import Exit
from zeromatrix.base.text import from_spreadsheet, to_spreadsheet

Status = Literal["passed", "failed", "xfailed", "error", "skipped"]


class Key(NamedTuple):
    """A suite's row has no stage, and `unit`, `ops` or `hipify` in place of a workload."""

    accelerator: str
    stack: str
    stage: int | None
    workload: str

    @property
    def family(self) -> str:
        suite = "ops" if self.workload == "hipify" else self.workload
        return f"{self.accelerator}-{suite if self.stage is None else f'zero{self.stage}'}"

    @property
    def session(self) -> str:
        return f"{self.family}({self.stack})"

    @property
    def column(self) -> str:
        return self.workload if self.stage is None else f"ZeRO-{self.stage}"

    @property
    def order(self) -> tuple[str, str, bool, int, str]:
        return self.accelerator, self.stack, self.stage is None, self.stage or 0, self.workload

    def __str__(self) -> str:
        return self.session if self.family.endswith(f"-{self.workload}") else f"{self.session} {self.workload}"


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Row(Record):
    accelerator: str
    stack: str
    stage: int | None = None
    workload: str
    status: Status
    phase: str = ""
    error: str = ""
    torch: str = ""
    deepspeed: str = ""
    ipex: str = ""
    breaks: int | None = None
    dynamo_breaks: int | None = None
    graphs: int | None = None
    recompiles: int | None = None
    skipped_frames: int | None = None
    settled: bool | None = None
    weight_error: float | None = None
    seconds: float | None = None
    run: str = ""
    started: str = ""
    definition: str = ""
    device: str = ""
    ranks: int | None = None
    backend: str = ""
    dtype: str = ""
    steps: int | None = None
    compile_seconds: float | None = None
    step_seconds: float | None = None
    peak_memory_mb: int | None = None
    note: str = ""
    trial: Literal["", "with", "bisect"] = ""
    base_definition: str = ""

    @classmethod
    def of(cls, key: Key, status: Status, **fields: Any) -> "Row":
        return cls(**key._asdict(), status=status, **fields)

    @property
    def key(self) -> Key:
        return Key(self.accelerator, self.stack, self.stage, self.workload)

    def changed(self, **fields: Any) -> "Row":
        return self.model_copy(update=fields)


class Break(Record):
    workload: str
    kind: Literal["break", "skipped_frame", "recompile"]
    owner: str
    file: str
    function: str
    line: int
    count: int
    reason: str = ""
    source: str = ""


class Item(Record):
    """One test, op or hipified file of a suite."""

    workload: str
    name: str
    status: Literal["passed", "failed", "xfailed", "error", "skipped", "built", "incompatible"]
    error: str = ""
    seconds: float | None = None


class Result(NamedTuple):
    row: Row
    breaks: Sequence[Break] = ()
    items: Sequence[Item] = ()


def breaking_lines(breaks: Iterable[Break]) -> set[tuple[str, str, int]]:
    return {(found.owner, found.file, found.line) for found in breaks if found.kind != "recompile"}


def exit_code(rows: Iterable[Row]) -> Exit:
    statuses = {row.status for row in rows} - {"skipped"}
    if "failed" in statuses:
        return Exit.FAILED
    return Exit.UNKNOWN if "error" in statuses or not statuses else Exit.PASSED


def csv_field(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.6f}".rstrip("0").rstrip(".")
    return "" if value is None else to_spreadsheet(str(value))


def to_csv(columns: Sequence[str], records: Iterable[Mapping[str, object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([csv_field(record.get(column)) for column in columns] for record in records)
    return text.getvalue()


R = TypeVar("R", bound=Record)


def from_csv(kind: type[R], text: str) -> list[R]:
    lines = csv.DictReader(io.StringIO(text, newline=""))
    return [kind(**{name: from_spreadsheet(value) for name, value in line.items() if value}) for line in lines]
