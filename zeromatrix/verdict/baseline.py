"""baseline.csv: a line for each row, followed by a line for each of its breaking places, tests or ops."""

import csv
import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import ValidationError

from zeromatrix.base.errors import UsageError, suggest
from zeromatrix.base.files import read_user_text, write_whole
from zeromatrix.base.text import from_spreadsheet
from zeromatrix.model.records import Item, Key, Row, to_csv
from zeromatrix.verdict.rules import SETTINGS, Facts, Place

FORMAT = 1
MAX_MB = 32
ROW_COLUMNS = ("status", "breaks", "settled", *SETTINGS)
COLUMNS = ("format", *Key._fields, *ROW_COLUMNS, "numerics", *Place._fields, "item")
CASE_MATTERS = ("file", "function", "item")


def write(path: Path, baseline: Mapping[Key, Facts]) -> None:
    lines: list[dict[str, object]] = []
    for key in sorted(baseline, key=lambda key: key.order):
        facts, start = baseline[key], {"format": FORMAT, **key._asdict()}
        figures = {name: getattr(facts.row, name) for name in ROW_COLUMNS}
        lines.append({**start, **figures, "numerics": "checked" if facts.numerics else ""})
        lines += [{**start, **place._asdict(), "breaks": count} for place, count in sorted(facts.places.items())]
        lines += [{**start, "item": name, "status": status} for name, status in sorted(facts.items.items())]
    write_whole(path, to_csv(COLUMNS, lines))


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
            for name in COLUMNS:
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


def _add(baseline: dict[Key, Facts], line: dict[str, str]) -> None:
    for name in ("format", "stage", "breaks", "ranks", "steps"):
        if not re.fullmatch(r"(\d+([.,]0{1,2})?)?", line[name]):
            raise ValueError(f"{name}: {line[name]!r} is not a whole number")
        line[name] = re.sub(r"[.,].*", "", line[name])
    for name in ("format", "accelerator", "stack", "workload"):
        if not line[name]:
            raise ValueError(f"{name} is empty")
    key = Key(line["accelerator"], line["stack"], int(line["stage"]) if line["stage"] else None, line["workload"])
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
    # An empty figure would switch its rule off.
    if (
        key.stage is not None
        and line["status"] == "passed"
        and (empty := [name for name in ROW_COLUMNS if not line[name]])
    ):
        raise ValueError(f"{empty[0]} is empty in a passed row")
    row = Row.model_validate({**key._asdict(), **{name: line[name] for name in ROW_COLUMNS if line[name]}})
    baseline[key] = Facts(row, numerics=bool(line["numerics"]))
