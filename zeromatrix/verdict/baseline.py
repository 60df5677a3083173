"""baseline.csv: a line for each row, followed by a line for each of its breaking places, tests or ops."""

import csv
import io
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from zeromatrix.base.errors import UsageError, suggest
from zeromatrix.base.files import read_user_text, write_whole
from zeromatrix.base.text import from_spreadsheet
from zeromatrix.cells.project import Project
from zeromatrix.kinds import kind_of
from zeromatrix.model.csv_text import to_csv
from zeromatrix.model.records import Item, Key, Row
from zeromatrix.protocol import stages
from zeromatrix.verdict.facts import SETTINGS, Facts, Place

FORMAT = 2
MAX_MB = 32
ROW_COLUMNS = ("status", "breaks", "settled", *SETTINGS)
FORMAT_1_COLUMNS = ("format", *Key._fields, *ROW_COLUMNS, "numerics", *Place._fields, "item")
FORMAT_2_COLUMNS = (*FORMAT_1_COLUMNS, "compiled", "tolerance", "checks", "commits", "imports")
COLUMNS = (*FORMAT_2_COLUMNS, "model_graphs", "nodes")
OPTIONAL_FIGURES = ("tolerance", "model_graphs", "nodes")
CASE_MATTERS = ("file", "function", "item", "commits", "imports")


def path_of(project: Project) -> Path:
    return project.results / "baseline.csv"


def accepted(project: Project) -> dict[Key, Facts]:
    return read(path_of(project)) if path_of(project).exists() else {}


def write(path: Path, baseline: Mapping[Key, Facts]) -> None:
    lines: list[dict[str, object]] = []
    for key in sorted(baseline, key=lambda key: key.order):
        facts, start = baseline[key], {"format": FORMAT, **key._asdict()}
        lines.append(
            {
                **start,
                **{name: getattr(facts.row, name) for name in (*ROW_COLUMNS, *OPTIONAL_FIGURES)},
                "numerics": "checked" if "numerics" in facts.checks else "",
                "compiled": facts.compiled,
                "checks": _pairs_text(facts.checks),
                "commits": _pairs_text(facts.commits),
                "imports": shlex.join(facts.files),
            }
        )
        lines += [{**start, **place._asdict(), "breaks": count} for place, count in sorted(facts.places.items())]
        lines += [{**start, "item": name, "status": status} for name, status in sorted(facts.items.items())]
    write_whole(path, to_csv(COLUMNS, lines))


def _pairs_text(pairs: Mapping[str, str]) -> str:
    return shlex.join(f"{name}={value}" for name, value in sorted(pairs.items()))


def _pairs(line: Mapping[str, str], column: str) -> dict[str, str]:
    words = shlex.split(line[column])
    if odd := [word for word in words if "=" not in word]:
        raise ValueError(f"{column}: {odd[0]!r} is not NAME=VALUE")
    return dict(word.rpartition("=")[::2] for word in words)


def read(path: Path) -> dict[Key, Facts]:
    baseline: dict[Key, Facts] = {}
    # Rows first: a spreadsheet may have sorted the lines another way.
    for number, line in sorted(_lines(path), key=lambda entry: bool(entry[1]["item"] or entry[1]["file"])):
        try:
            _add(baseline, line)
        except ValidationError as error:
            first = error.errors()[0]
            raise UsageError(
                f"{path}:{number}: {first['loc'][0]}: {first['input']!r} is not valid: {first['msg'].lower()}"
            ) from None
        except ValueError as error:
            raise UsageError(f"{path}:{number}: {error}") from None
    return baseline


def _lines(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    text = read_user_text(path, MAX_MB)
    if conflict := re.search(r"^(<{7}|={7}|>{7})", text, re.MULTILINE):
        raise UsageError(f"{path}:{text.count(chr(10), 0, conflict.start()) + 1}: an unresolved merge conflict")
    header = re.search(r"^.*\baccelerator\b.*\bstack\b.*$|^.*\bstack\b.*\baccelerator\b.*$", text, re.M | re.I)
    if header is None:
        raise UsageError(f"{path}: no header line; a baseline starts with {','.join(COLUMNS[:5])}")
    above = text.count("\n", 0, header.start())
    delimiter = max(",;\t|", key=header[0].count)
    reader = csv.reader(io.StringIO(text[header.start() :]), delimiter=delimiter, skipinitialspace=True)
    try:
        names = [name.strip().lower() for name in next(reader)]
        for cells in reader:
            line = {name: from_spreadsheet(cell.strip()) for name, cell in zip(names, cells, strict=False)}
            if not any(line.values()):
                continue
            where = f"{path}:{above + reader.line_num}"
            if line.get("format", "").isdecimal() and int(line["format"]) > FORMAT:
                raise UsageError(
                    f"{where}: format {line['format']} is newer than this release's {FORMAT}; upgrade zeromatrix"
                )
            for name in FORMAT_2_COLUMNS if line.get("format", "").startswith("2") else FORMAT_1_COLUMNS:
                if names.count(name) != 1:
                    odd = [other for other in names if other and other not in COLUMNS]
                    raise UsageError(
                        f"{path}:{above + 1}: needs one column {name!r}{suggest(name, odd) if odd else ''}"
                    )
            if any(cells[len(names) :]):
                raise UsageError(f"{where}: more fields than the header has")
            yield (
                above + reader.line_num,
                {name: line.get(name, "") if name in CASE_MATTERS else line.get(name, "").lower() for name in COLUMNS},
            )
    except csv.Error as error:
        raise UsageError(f"{path}:{above + reader.line_num}: {error}") from None


class _Judged(BaseModel):
    compiled: bool | None
    checks: dict[str, Literal["passed", "xfailed"]]


def _add(baseline: dict[Key, Facts], line: dict[str, str]) -> None:
    for name in ("format", "breaks", "ranks", "steps", "model_graphs", "nodes"):
        if not re.fullmatch(r"(\d+([.,]0{1,2})?)?", line[name]):
            raise ValueError(f"{name}: {line[name]!r} is not a whole number")
        line[name] = re.sub(r"[.,].*", "", line[name])
    for name in ("format", "accelerator", "stack", "workload"):
        if not line[name]:
            raise ValueError(f"{name} is empty")
    stage = stages.parsed(re.sub(r"(?<=\d)[.,]0{1,2}$", "", line["stage"])) if line["stage"] else None
    key = Key(line["accelerator"], line["stack"], stage, line["workload"])
    if line["item"] or line["file"]:
        if key not in baseline:
            raise ValueError(f"{key} has this line, but no line with its status")
        if line["item"]:
            baseline[key].items[line["item"]] = Item.model_validate({**line, "name": line["item"]}).status
        else:
            baseline[key].places[Place(line["owner"], line["file"], line["function"])] = int(line["breaks"] or 0)
        return
    if key in baseline:
        raise ValueError(f"{key} stands here a second time")
    if line["status"] not in ("passed", "xfailed"):
        raise ValueError(f"status: {line['status']!r} can't be in a baseline; choose from passed, xfailed")
    line["tolerance"] = line["tolerance"].replace(",", ".")
    figures = {name: line[name] for name in (*ROW_COLUMNS, *OPTIONAL_FIGURES) if line[name]}
    row = Row.model_validate({**key._asdict(), **figures})
    if row.status == "passed" and (empty := [name for name in kind_of(row).baseline_needs(row) if not line[name]]):
        raise ValueError(f"{empty[0]} is empty in a passed row")
    # Format 1 has this one check, in a column of its own.
    checks = ({"numerics": row.status} if line["numerics"] else {}) | _pairs(line, "checks")
    judged = _Judged.model_validate({"compiled": line["compiled"] or None, "checks": checks})
    baseline[key] = Facts(
        row, judged.compiled, dict(judged.checks), commits=_pairs(line, "commits"), files=shlex.split(line["imports"])
    )
