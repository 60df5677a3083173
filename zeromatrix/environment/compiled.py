"""Removes bytecode that was cut short. Python checks only its header, and then fails on the rest."""

import contextlib
import json
import os
from pathlib import Path

from zeromatrix.base.files import read_json, write_whole

FILE = "bytecode.json"


def note_sizes(environment: Path) -> None:
    """Records the size of each new .pyc file. An earlier size stands until `drop_damaged` has judged it."""
    known = read_json(environment / FILE)
    sizes: dict[str, int] = {}
    with contextlib.suppress(OSError):  # a full disk must not cost the row
        for parent, _, files in os.walk(environment / "lib"):
            if parent.endswith("__pycache__"):
                prefix = os.path.relpath(parent, environment)
                new = [name for name in files if name.endswith(".pyc") and f"{prefix}/{name}" not in known]
                sizes |= {f"{prefix}/{name}": os.stat(f"{parent}/{name}").st_size for name in new}
        if sizes:
            write_whole(environment / FILE, json.dumps(known | sizes))


def drop_damaged(environment: Path) -> None:
    known, kept = read_json(environment / FILE), {}
    for name, size in known.items():
        with contextlib.suppress(FileNotFoundError):
            if os.stat(f"{environment}/{name}").st_size == size:
                kept[name] = size
            else:
                os.unlink(f"{environment}/{name}")
    if kept != known:
        write_whole(environment / FILE, json.dumps(kept))
