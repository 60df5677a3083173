"""Turns Dynamo's events into rows that are equal on every machine."""

from __future__ import annotations

import functools
import json
import linecache
import os
import re
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from zeromatrix.protocol.measurements import BreakLine

from ..base.imports import STANDARD_LIBRARY

OWNERS = {"torch": "torch", "deepspeed": "deepspeed", "intel_extension_for_pytorch": "ipex"}
REASON_LENGTH = 300
VOLATILE = [
    (r"^\d+/\d+(_\d+)?: ", ""),  # a compile id
    (r"\s+# .*", ""),  # a guard's source comment
    (r"( at)? 0x[0-9a-fA-F]{6,}", ""),
    (r"\b\d{9,}\b", "<id>"),
    (r"(?<![\w.:/])/(?:[^/\n'\"<>:,()]+/)+(?=[\w.-]+)", ""),  # folders
    (r"\s+", " "),
]


class Event(NamedTuple):
    kind: str
    path: str
    function: str
    line: int
    reason: str
    # The file and the line of each frame that led there, the innermost first.
    callers: tuple[tuple[str, int], ...] = ()


def one_line(reason: str) -> str:
    """Newer torch gives a headline, hints and then the context, which names the call or opcode."""
    headline = reason.strip().splitlines()[0] if reason.strip() else "no reason given"
    context = re.search(r"Developer debug context: *(.*)", reason)
    return without_volatile(f"{headline}: {context[1]}" if context and context[1].strip() else headline)


def without_volatile(text: str) -> str:
    for pattern, replacement in VOLATILE:
        text = re.sub(pattern, replacement, text)
    return text.strip()[:REASON_LENGTH]


def source_name(function: str) -> str:
    while True:
        resumed = re.fullmatch(r"<?(?:torch_dynamo_)?resume[_ ]in[_ ](.+?)(?:_at_\d+)?>?", function)
        if not resumed:
            return function
        function = resumed[1]


class Places(NamedTuple):
    """Where the user's own code is."""

    root: Path
    workload: Path
    builtin: bool = False


def locate(path: str, places: Places) -> tuple[str, str]:
    """The owner of a source file, and its path relative to its package or to matrix.yaml."""
    root, workload, builtin = places
    if path.startswith("<"):
        return "other", re.sub(r"[.\-]?\d+", "", path)
    file = Path(os.path.abspath(path))
    if builtin and file == workload:
        return "user", file.name
    for package, owner in OWNERS.items():
        folder = Path(getattr(sys.modules.get(package), "__file__", None) or "/none/x").parent
        if file.is_relative_to(folder):
            return owner, file.relative_to(folder).as_posix()
    for index, part in reversed(list(enumerate(file.parts))):
        if part in ("site-packages", "dist-packages"):
            return "other", "/".join(file.parts[index + 1 :])
    for folder in (Path(STANDARD_LIBRARY), Path(__file__).parents[1]):
        if file.is_relative_to(folder):
            return "other", file.relative_to(folder).as_posix()
    if file.is_relative_to(root) or file.is_relative_to(workload.parent):
        return "user", os.path.relpath(file, root)
    return "other", file.name


def lines(events: Counter[Event], places: Places) -> list[BreakLine]:
    counts: Counter[BreakLine] = Counter()
    first: dict[BreakLine, Event] = {}
    for event, count in events.items():
        owner, file = locate(event.path, places)
        number = event.line or 0
        source = linecache.getline(event.path, number).strip()
        line = BreakLine(event.kind, owner, file, source_name(event.function), number, one_line(event.reason), source)
        counts[line] += count
        first.setdefault(line, event)
    return [_explained(replace(line, count=count), first[line], places) for line, count in counts.items()]


def _explained(line: BreakLine, event: Event, places: Places) -> BreakLine:
    hint = re.search(r"Hint: *(.*)", event.reason)
    line = replace(line, hint=without_volatile(hint[1]) if hint else "", dynamo_id=_dynamo_id(event.reason))
    if line.owner == "user":
        return line
    located = ((*locate(path, places), number) for path, number in event.callers)
    called_from = next((f"{file}:{number}" for owner, file, number in located if owner == "user"), "")
    library = line.owner if line.owner != "other" else line.file.partition("/")[0].removesuffix(".py")
    return replace(line, library=library, called_from=called_from)


def _dynamo_id(reason: str) -> str:
    """Newer torch links to it. Older torch has only its registry, and the oldest no ids."""
    linked = re.search(r"/gb(\d{4})\b", reason)
    return f"GB{linked[1]}" if linked else _registry().get(reason.strip().partition("\n")[0].strip(), "")


@functools.cache
def _registry() -> dict[str, str]:
    file = (
        Path(getattr(sys.modules.get("torch"), "__file__", "none")).with_name("_dynamo") / "graph_break_registry.json"
    )
    entries = json.loads(file.read_bytes()) if file.is_file() else {}
    return {entry["Gb_type"]: name for name, versions in entries.items() for entry in versions}
