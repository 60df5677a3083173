"""Turns Dynamo's events into rows that are equal on every machine."""

from __future__ import annotations

import linecache
import os
import re
import sys
import sysconfig
from collections import Counter
from pathlib import Path
from typing import Any

from .dynamo import Event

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


def one_line(reason: str) -> str:
    """Newer torch gives a headline, hints and then the context, which names the call or opcode."""
    headline = reason.strip().splitlines()[0] if reason.strip() else "no reason given"
    context = re.search(r"Developer debug context: *(.*)", reason)
    text = f"{headline}: {context[1]}" if context and context[1].strip() else headline
    for pattern, replacement in VOLATILE:
        text = re.sub(pattern, replacement, text)
    return text.strip()[:REASON_LENGTH]


def source_name(function: str) -> str:
    while True:
        resumed = re.fullmatch(r"<?(?:torch_dynamo_)?resume[_ ]in[_ ](.+?)(?:_at_\d+)?>?", function)
        if not resumed:
            return function
        function = resumed[1]


def locate(path: str, root: Path, workload: Path, builtin: bool) -> tuple[str, str]:
    """The owner of a source file, and its path relative to its package or to matrix.yaml."""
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
    for folder in (Path(sysconfig.get_path("stdlib")), Path(__file__).parent):
        if file.is_relative_to(folder):
            return "other", file.relative_to(folder).as_posix()
    if file.is_relative_to(root) or file.is_relative_to(workload.parent):
        return "user", os.path.relpath(file, root)
    return "other", file.name


def rows(events: Counter[Event], root: Path, workload: Path, builtin: bool) -> list[dict[str, Any]]:
    merged: dict[tuple[Any, ...], dict[str, Any]] = {}
    for event, count in events.items():
        owner, file = locate(event.path, root, workload, builtin)
        row = {
            "kind": event.kind,
            "owner": owner,
            "file": file,
            "function": source_name(event.function),
            "line": event.line or 0,
            "reason": one_line(event.reason),
            "source": linecache.getline(event.path, event.line or 0).strip(),
        }
        merged.setdefault(tuple(row.values()), {**row, "count": 0})["count"] += count
    return list(merged.values())
