"""Run folders. Each appears whole or not at all, and is never rewritten."""

import csv
import json
import os
import re
import secrets
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from zeromatrix import __version__
from zeromatrix.base.files import read_json
from zeromatrix.base.text import one_line
from zeromatrix.model.records import Break, Item, Record, Result, Row, from_csv, to_csv

FORMAT = 1
TABLES: dict[str, type[Record]] = {"rows.csv": Row, "breaks.csv": Break, "items.csv": Item}
PARTIAL = ".partial-"


def now() -> str:
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def new_id() -> str:
    return secrets.token_hex(4)


@dataclass(frozen=True)
class Start:
    time: str = field(default_factory=now)
    id: str = field(default_factory=new_id)

    @property
    def name(self) -> str:
        return f"{re.sub('[-:]', '', self.time[:19])}Z-{self.id}"


def write(results: Path, start: Start, measured: Sequence[Result], report: dict[str, Any], log: str) -> list[Result]:
    """Gives the results as stored."""
    stored = [result._replace(row=result.row.changed(run=start.name, started=start.time)) for result in measured]
    tables: dict[str, Sequence[Record]] = {
        "rows.csv": [result.row for result in stored],
        "breaks.csv": [found for result in stored for found in result.breaks],
        "items.csv": [item for result in stored for item in result.items],
    }
    texts = {name: to_csv(list(TABLES[name].model_fields), map(vars, records)) for name, records in tables.items()}
    files = {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    manifest = {
        "format": FORMAT,
        "zeromatrix": __version__,
        "started": start.time,
        "session": stored[0].row.key.session,
        "sizes": {name: len(data) for name, data in files.items()},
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


@dataclass(frozen=True)
class Run:
    folder: Path
    rows: list[Row]

    def result(self, row: Row) -> Result:
        breaks = from_csv(Break, (self.folder / "breaks.csv").read_text("utf-8"))
        items = from_csv(Item, (self.folder / "items.csv").read_text("utf-8"))
        return Result(
            row,
            [found for found in breaks if found.workload == row.workload],
            [item for item in items if item.workload == row.workload],
        )


@dataclass(frozen=True)
class Unreadable:
    """`session` is empty where even that can't be read."""

    folder: Path
    cause: str
    started: str
    session: str

    def __str__(self) -> str:
        return f"the run folder {self.folder.name} can't be read: {self.cause}"


READ_ERRORS = (OSError, ValueError, TypeError, KeyError, AttributeError, csv.Error)


def unreadable(folder: Path, error: Exception) -> Unreadable:
    manifest = read_json(folder / "run.json")
    # Without its manifest, the end of the second in its name; without that, as if it were the newest.
    stamp = re.match(r"(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)(\d\d)", folder.name)
    named = "{}-{}-{}T{}:{}:{}.999999Z".format(*stamp.groups()) if stamp else "9999"
    cause = (
        f"{Path(error.filename).name}: {error.strerror}"
        if isinstance(error, OSError) and error.filename
        else str(error)
    )
    return Unreadable(folder, one_line(cause), str(manifest.get("started", named)), str(manifest.get("session", "")))


def read(folder: Path) -> Run | Unreadable:
    try:
        manifest = read_json(folder / "run.json")
        if not isinstance(manifest.get("format"), int):
            raise ValueError("run.json is missing or truncated")
        if manifest["format"] > FORMAT:
            raise ValueError(
                f"it has format {manifest['format']}, newer than this release's {FORMAT}; upgrade zeromatrix"
            )
        for name in TABLES:
            if (size := os.stat(f"{folder}/{name}").st_size) != manifest["sizes"][name]:
                raise ValueError(f"{name} is truncated or changed: {size} bytes, not {manifest['sizes'][name]}")
        return Run(folder, from_csv(Row, (folder / "rows.csv").read_text("utf-8")))
    except READ_ERRORS as error:
        return unreadable(folder, error)


def folders(results: Path) -> list[Path]:
    if not (results / "runs").is_dir():
        return []
    with os.scandir(results / "runs") as entries:
        names = sorted(entry.name for entry in entries if entry.is_dir() and not entry.name.startswith("."))
    return [results / "runs" / name for name in names]
