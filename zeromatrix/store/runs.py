"""Run folders. Each appears whole or not at all, and is never rewritten."""

import contextlib
import csv
import functools
import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from functools import cached_property
from pathlib import Path
from typing import Any

from zeromatrix import __version__
from zeromatrix.base.files import read_json
from zeromatrix.base.text import one_line
from zeromatrix.model.csv_text import from_csv, to_csv
from zeromatrix.model.records import Break, Check, Condition, Input, Item, Part, Result, Row, Step, TraceFile
from zeromatrix.store import older

FORMAT = 4
# Each table of a Result, stored as NAME.csv.
PARTS: dict[str, type[Part]] = {
    "breaks": Break,
    "items": Item,
    "checks": Check,
    "inputs": Input,
    "steps": Step,
    "conditions": Condition,
}
ROW_FIELDS = [name for name in Row.model_fields if name != "absence"]
PARTIAL = ".partial-"
NAME = re.compile(r"\d{8}T\d{6}Z-[0-9a-f]{8}")
ROWS_START = b"accelerator,stack,stage,workload,status,"
# The files of a run folder that have no entry in its manifest.
UNLISTED_FILES = ("run.json", "environment.json", "log.txt")
READ_ERRORS = (OSError, ValueError, TypeError, KeyError, AttributeError, csv.Error)


def now(seconds_ahead: float = 0) -> str:
    return (datetime.now(timezone.utc) + timedelta(seconds=seconds_ahead)).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def new_id() -> str:
    return secrets.token_hex(4)


@dataclass(frozen=True)
class Start:
    time: str = field(default_factory=now)
    id: str = field(default_factory=new_id)
    # Runs that were already stored but are not dated earlier: whatever the clocks say, this one is newer.
    after: Sequence[str] = ()

    @classmethod
    def beginning(cls, results: Path, run_id: str = "") -> "Start":
        stored = [folder.name for folder in folders(results)]
        start = cls(id=run_id or new_id())
        return cls(start.time, start.id, [name for name in stored if name >= start.name.partition("-")[0]])

    @property
    def name(self) -> str:
        return f"{re.sub('[-:]', '', self.time[:19])}Z-{self.id}"


def write(results: Path, start: Start, measured: Sequence[Result], report: dict[str, Any], log: str) -> list[Result]:
    """Gives the results as stored."""
    stored = [result.with_row(run=start.name, started=start.time) for result in measured]
    texts = {"rows.csv": to_csv(ROW_FIELDS, [vars(result.row) for result in stored])}
    for name, part in PARTS.items():
        records = [vars(record) for result in stored for record in getattr(result, name)]
        texts[f"{name}.csv"] = to_csv(list(part.model_fields), records)
    files = {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    files |= {_trace_name(result.row): result.trace.read() for result in stored if result.trace}
    manifest = {
        "format": FORMAT,
        "zeromatrix": __version__,
        "started": start.time,
        "session": stored[0].row.key.session,
        "after": list(start.after),
        "sizes": {name: len(data) for name, data in files.items()},
        "sha256": {name: hashlib.sha256(data).hexdigest() for name, data in files.items()},
    }
    files |= {
        name: json.dumps(value, indent=1).encode()
        for name, value in (("run.json", manifest), ("environment.json", report))
    }
    files["log.txt"] = log.encode(errors="backslashreplace")
    partial = results / "runs" / f"{PARTIAL}{start.id}"
    try:
        partial.mkdir(parents=True)
        for name, data in files.items():
            with (partial / name).open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        partial.rename(results / "runs" / start.name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return stored


class _Records(Sequence[Part]):
    """One workload's lines of a table, parsed when they are first asked for."""

    def __init__(self, kind: type[Part], text: str, workload: str) -> None:
        self._kind, self._text, self._workload = kind, text, workload

    @cached_property
    def _parsed(self) -> list[Part]:
        return [record for record in from_csv(self._kind, self._text) if record.workload == self._workload]

    def __getitem__(self, at: Any) -> Any:
        return self._parsed[at]

    def __len__(self) -> int:
        return len(self._parsed)

    def __iter__(self) -> Iterator[Part]:
        return iter(self._parsed)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self._parsed == list(other)


@dataclass(frozen=True)
class Run:
    folder: Path
    manifest: dict[str, Any]
    rows: list[Row]

    @property
    def format(self) -> int:
        return int(self.manifest["format"])

    @property
    def after(self) -> Sequence[str]:
        return list(self.manifest.get("after", ()))

    def result(self, row: Row) -> Result:
        """The row with its tables. Raises one of READ_ERRORS if a table is damaged."""
        parts: dict[str, Any] = {}
        for name, kind in PARTS.items():
            if f"{name}.csv" in self.manifest["sizes"]:
                records = _Records(kind, _table(self.folder, f"{name}.csv", self.manifest), row.workload)
                # The conditions are most of a run's lines, and only a comparison reads them.
                parts[name] = records if name == "conditions" else list(records)
        if (name := _trace_name(row)) in self.manifest["sizes"]:
            read = functools.partial(_intact, self.folder, name, self.manifest)
            parts["trace"] = TraceFile(self.manifest["sha256"][name], read)
        result = Result(row, **parts)
        return result if self.format == FORMAT else older.result(result, self.format)


def _trace_name(row: Row) -> str:
    return f"trace-{row.workload}.npz"


def _table(folder: Path, name: str, manifest: dict[str, Any]) -> str:
    return _intact(folder, name, manifest).decode()


def _intact(folder: Path, name: str, manifest: dict[str, Any]) -> bytes:
    with open(f"{folder}/{name}", "rb", buffering=0) as file:
        data = file.readall()
    # Format 1 has no checksums, but a crash leaves zeros, which no table holds.
    intact = (
        b"\0" not in data if manifest["format"] == 1 else hashlib.sha256(data).hexdigest() == manifest["sha256"][name]
    )
    if not intact:
        raise ValueError(f"{name} is damaged: its content is not what was written")
    return data


@dataclass(frozen=True)
class Unreadable:
    """A run folder that can't be read. `session` is empty where not even that is known."""

    folder: Path
    cause: str
    started: str
    session: str

    def __str__(self) -> str:
        return f"the run folder {self.folder.name} can't be read: {self.cause}"


def unreadable(folder: Path, error: Exception) -> Unreadable:
    # Where nothing gives its start: the end of the second in its name; without that, as if it were the newest.
    stamp = re.match(r"(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)(\d\d)", folder.name)
    known = {"started": "{}-{}-{}T{}:{}:{}.999999Z".format(*stamp.groups()) if stamp else "9999", "session": ""}
    with contextlib.suppress(IndexError, *READ_ERRORS):
        row = from_csv(Row, (folder / "rows.csv").read_text("utf-8"))[0]
        known = {"started": row.started or known["started"], "session": row.key.session}
    known |= read_json(folder / "run.json")
    cause = (
        f"{Path(error.filename).name}: {error.strerror}"
        if isinstance(error, OSError) and error.filename
        else str(error)
    )
    return Unreadable(folder, one_line(cause), str(known["started"]), str(known["session"]))


def read(folder: Path) -> Run | Unreadable:
    try:
        manifest = read_json(folder / "run.json")
        stated = manifest.get("format")
        if not isinstance(stated, int):
            raise ValueError("run.json is missing or truncated")
        if stated > FORMAT:
            raise ValueError(f"it has format {stated}, newer than this release's {FORMAT}; upgrade zeromatrix")
        for name, written in manifest["sizes"].items():
            if (size := os.stat(f"{folder}/{name}").st_size) != written:
                raise ValueError(f"{name} is truncated or changed: {size} bytes, not {written}")
        rows = from_csv(Row, _table(folder, "rows.csv", manifest))
        if not rows:
            raise ValueError("rows.csv holds no row")
        return Run(folder, manifest, list(map(older.row_of_format_1, rows)) if stated == 1 else rows)
    except READ_ERRORS as error:
        return unreadable(folder, error)


def folders(results: Path) -> list[Path]:
    """The run folders, damaged ones too. Other programs, such as TensorBoard, keep their own beside them."""
    if not (results / "runs").is_dir():
        return []
    with os.scandir(results / "runs") as entries:
        names = sorted(entry.name for entry in entries if entry.is_dir() and not entry.name.startswith("."))
    return [folder for name in names if _is_run(folder := results / "runs" / name)]


def _is_run(folder: Path) -> bool:
    if NAME.fullmatch(folder.name):
        try:
            files = {name for name in os.listdir(folder) if not name.startswith(".")}
        except OSError:
            return True
        return not files or bool(files & {*UNLISTED_FILES, "rows.csv", *(f"{name}.csv" for name in PARTS)})
    with contextlib.suppress(OSError), (folder / "rows.csv").open("rb") as file:  # one that was renamed
        if file.read(len(ROWS_START)) == ROWS_START:
            return True
    return {"zeromatrix", "format"} <= read_json(folder / "run.json").keys()


def remove(run: Run) -> bool:
    """Whether it was removed. A link stays, and so does a folder to which the user has added a file."""
    folder = run.folder
    if folder.is_symlink() or set(os.listdir(folder)) - {*UNLISTED_FILES, *run.manifest["sizes"]}:
        return False
    # Renamed first, so that no merge sees a half-removed folder.
    shutil.rmtree(folder.rename(folder.with_name(f"{PARTIAL}{new_id()}")))
    return True


def partial_folders(results: Path) -> list[Path]:
    """Those that are being written or removed, or were when their command was killed."""
    candidates = (results / "runs").glob(f"{PARTIAL}*")
    return [path for path in candidates if re.fullmatch(rf"{PARTIAL}([0-9a-f]{{8}}|{NAME.pattern})", path.name)]
