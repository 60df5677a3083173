"""Completes the trace that rank 0 wrote with every rank's marks of its samples and random numbers."""

import hashlib
import io
import json
import zipfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from zeromatrix.model.records import TraceFile
from zeromatrix.protocol.measurements import RankTrace
from zeromatrix.protocol.state import RankState
from zeromatrix.protocol.trace import CHECKSUM_PRIME, HEADER, TRACE_FILE, ModuleCall


def read(folder: Path, states: Sequence[RankState]) -> TraceFile | None:
    ranks = [state.trained.traces for state in states if state.trained]
    if len(ranks) < len(states):
        return None
    try:
        with np.load(folder / TRACE_FILE) as written:
            arrays: dict[str, Any] = dict(written)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):  # a comparison says that the row has none
        return None
    header = json.loads(arrays[HEADER].tobytes())
    for number, (engine, *parts) in enumerate(zip(header["engines"], *ranks, strict=False)):
        engine["inputs"] = {name: marks.are_tokens for part in parts for name, marks in part.inputs.items()}
        tables = _summed(parts, list(engine["inputs"]))
        if pooled := _pooled(parts):
            engine["pooled_calls"] = [asdict(call) for call, _ in pooled]
            tables["pooled"] = np.array([[sketches for _, sketches in pooled]], dtype=np.float32)
        if logged := min(len(part.logged) for part in parts):
            tables["logged"] = np.mean([part.logged[:logged] for part in parts], axis=0)
        arrays |= {f"{number}/{name}": table for name, table in tables.items()}
    return packed(header, arrays)


def packed(header: dict[str, Any], arrays: dict[str, Any]) -> TraceFile:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **{**arrays, HEADER: np.frombuffer(json.dumps(header).encode(), np.uint8)})
    data = buffer.getvalue()
    return TraceFile(hashlib.sha256(data).hexdigest(), lambda: data)


def _pooled(ranks: Sequence[RankTrace]) -> list[tuple[ModuleCall, Any]]:
    """The calls that the ranks with samples of their own have all made alike, with the sums of their sketches."""
    by_rank = [{(each.call.name, each.call.call): each for each in rank.pooled} for rank in ranks if rank.pooled]
    return [
        (first.call, np.sum([own[key].sketches for own in by_rank], axis=0))
        for key, first in next(iter(by_rank), {}).items()
        if first.call.output_shape and all(key in own and own[key].call == first.call for own in by_rank)
    ]


def _summed(ranks: Sequence[RankTrace], names: Sequence[str]) -> dict[str, Any]:
    """Each table has a row for every step, and in it an entry for each input."""
    steps = min(len(rank.draws) for rank in ranks)
    tables = {"draws": np.sum([rank.draws[:steps] for rank in ranks], axis=0)}
    for field in ("sizes", "checksums", "bags") if names else ():
        of_inputs = [
            np.sum([getattr(rank.inputs[name], field)[:steps] for rank in ranks if name in rank.inputs], axis=0)
            for name in names
        ]
        tables[f"input_{field}"] = np.stack(of_inputs, axis=1)
    if names:
        tables["input_checksums"] %= CHECKSUM_PRIME
    return tables
