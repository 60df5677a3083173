"""Makes a small copy's folder. It runs in a process of its own."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import pickle
import shutil
import sys
import traceback
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from ...base.stops import describe
from . import checkpoints, choosing, configs, sizes
from .loaders import DIFFUSERS, Wanted

RECORD = "small_copy.json"


@dataclass(frozen=True)
class Order:
    wanted: Wanted
    parts: int
    folder: str


@dataclass(frozen=True)
class Copy:
    changes: dict[str, Any] = field(default_factory=dict)
    weights: int = 0
    real_weights: int = 0
    # Those of its largest list of layers.
    layers: int = 0
    real_layers: int = 0
    # Why there is none.
    error: str = ""

    @staticmethod
    def read(folder: Path) -> Copy:
        return Copy(**json.loads((folder / RECORD).read_bytes()))


def main() -> None:
    sys.path[:], pickled = pickle.load(sys.stdin.buffer)
    order = pickle.loads(pickled)
    # Each rank that misses the folder makes one, and the first to finish stands.
    unfinished = Path(f"{order.folder}.{os.getpid()}")
    unfinished.mkdir()
    try:
        copy = made(order.wanted, order.parts, unfinished)
    except Exception as error:
        traceback.print_exc()
        copy = Copy(error=str(error) if isinstance(error, choosing.NoCopy) else describe(error))
    (unfinished / RECORD).write_text(json.dumps(asdict(copy)), encoding="utf-8")
    with contextlib.suppress(OSError):
        unfinished.rename(order.folder)
    shutil.rmtree(unfinished, ignore_errors=True)
    sys.stdout.flush()
    os._exit(0)  # the libraries take a second to end


def made(wanted: Wanted, parts: int, folder: Path) -> Copy:
    """For a model that is loaded, the folder gets its checkpoint."""
    torch.manual_seed(0)
    if wanted.library == DIFFUSERS:
        with torch.device("meta"):
            real = wanted.kind.from_config(wanted.values)
        changes = configs.differences(wanted.values, sizes.of_diffusers(wanted.values, parts))
        small = saved = wanted.kind.from_config(configs.changed(wanted.values, changes))
    else:
        real = choosing.built(wanted.kind, wanted.config, {}, "meta")
        keeps_width = bool(wanted.source and wanted.source.is_part_of_a_pipeline)
        changes = choosing.chosen(wanted.kind, wanted.config, real, parts, keeps_width=keeps_width)
        small = choosing.built(wanted.kind, wanted.config, changes, "meta")
        saved = _as_published(wanted, changes) if wanted.source else None
    if wanted.source:
        checkpoints.write(saved, wanted.source, changes, folder)
    layers, real_layers = (len(next(iter(choosing.stacks(model)), ())) for model in (small, real))
    return Copy(changes, choosing.count(small), choosing.count(real), layers, real_layers)


def _as_published(wanted: Wanted, changes: dict[str, Any]) -> Any:
    """The checkpoint may be of another class than the script's, which then adds a head or takes a part."""
    assert wanted.source is not None
    written = json.loads(wanted.source.config_text)
    name = next(iter(written.get("architectures") or ()), "")
    kind = getattr(importlib.import_module("transformers"), name, None) or wanted.kind
    if kind.config_class is not type(wanted.config):
        kind = wanted.kind
    config = type(wanted.config).from_pretrained(
        wanted.source.place, subfolder=wanted.source.subfolder, **wanted.source.options
    )
    torch.manual_seed(0)
    return choosing.built(kind, config, changes)
