"""Does the engine's export give the trained weights, in each format that this release offers?"""

from __future__ import annotations

import importlib
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Callable

import torch

from zeromatrix.protocol.checks import Outcome

from ..base.meetings import Meetings
from ..base.stops import Stop, blaming_the_stack
from ..base.wording import some
from ..checkpoints.room import lack_of_room, ran_out_of_memory
from ..engines.layout import Layout
from ..engines.protocol import Exports
from ..tensors import ranks
from ..tensors.views import CHUNK
from ._subject import Training

SHARDS = 3


def run(training: Training) -> Outcome:
    layout, engine = training.audit.layout, training.audit.engine
    if layout is None or engine.checkpoints.why_not():
        return Outcome("skipped", detail=training.audit.unknown or engine.checkpoints.why_not())
    needs = training.checkpoint.sizes
    exports = engine.checkpoints.exports(int(needs.exported / SHARDS))
    if isinstance(exports, str):
        return Outcome("skipped", detail=exports)
    if guessed := next((weight.name for weight in layout.weights if weight.split and weight.split.is_guess), ""):
        return Outcome("skipped", detail=f"nothing says how the ranks' parts of {guessed} fit together")
    disk = needs.module + needs.optimizer + needs.exported
    if reason := lack_of_room(training.reporter.folder, disk, host=needs.optimizer + 2 * needs.exported):
        return Outcome("skipped", detail=reason)

    failures: list[str] = []
    source, most = "" if exports.is_of_module else training.checkpoint.save(), 0
    reporter, meetings = training.reporter, training.meetings(f"export-{training.checkpoint.folder.name}")
    for name, write in exports.formats.items():
        reporter.publish(doing=f"checking export as {name}")
        target = reporter.folder / "exported"
        if stopped := _export(write, source, target, meetings, exports.is_of_module):
            shutil.rmtree(target, ignore_errors=True)
            status, error = stopped
            if not (reason := ran_out_of_memory(error)):
                return Outcome(status, detail=f"exporting as {name}: {error}", crashed=True)
            if failures:
                break
            return Outcome("skipped", detail=reason)
        wrong = _wrong_weights(engine.module, layout, _read(target), exports)
        meetings.gather()
        shutil.rmtree(target, ignore_errors=True)
        meetings.gather()
        if wrong:
            most = max(most, len(wrong))
            failures.append(f"as {name}, {len(wrong)} of {len(layout.weights)} weights are wrong: {some(wrong)}")
    if failures:
        return Outcome("failed", most, 0, f"{exports.tool} doesn't give the trained weights: {'; '.join(failures)}")
    return Outcome("passed", 0, 0, f"as {', '.join(exports.formats)}{exports.left_out}")


def _export(write: Callable[[str, Path], None], source: str, target: Path, meetings: Meetings, by_all: bool) -> Any:
    """Rank 0 does it, as a user would, unless it takes all. If it goes wrong, every rank gets the status and error."""
    stopped = None
    if by_all or ranks.rank_in(ranks.world()) == 0:
        target.mkdir(exist_ok=True)
        try:
            with blaming_the_stack():
                write(source, target)
        except Stop as stop:
            stopped = stop.status, str(stop)
    return next(filter(None, meetings.gather(stopped)), None)


def _read(folder: Path) -> dict[str, torch.Tensor]:
    """Loads an export, by its index if it has one. The files are mapped, not read into memory."""
    index = next(folder.glob("*.index.json"), None)
    listed = json.loads(index.read_bytes())["weight_map"] if index else {}
    tensors: dict[str, torch.Tensor] = {}
    for file in (path for path in folder.iterdir() if path.suffix in (".bin", ".safetensors")):
        if file.suffix == ".bin":
            found = torch.load(str(file), map_location="cpu", mmap=True, weights_only=True)
        else:
            found = importlib.import_module("safetensors.torch").load_file(file)
        tensors |= {name: tensor for name, tensor in found.items() if not index or listed.get(name) == file.name}
    return tensors


def _wrong_weights(
    module: torch.nn.Module, layout: Layout, exported: Mapping[str, torch.Tensor], exports: Exports
) -> list[str]:
    """Each rank compares what it holds: its pieces of the masters, and of the frozen weights."""
    held = {weight: [weight.shard()] for weight in layout.weights if exports.is_of_module or not weight.optimized}
    for master in () if exports.is_of_module else layout.masters:
        for piece in master.pieces:
            held.setdefault(piece.weight, []).append((piece.start, piece.of(master.values)))
    names: dict[int, list[str]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    wrong = []
    for weight, parts in held.items():
        # A tied weight may stand under any of its names.
        copies = [exported[name] for name in names.get(id(weight.parameter), []) if name in exported]
        due = id(weight.parameter) in names and exports.includes(weight)
        if due and not copies:
            wrong.append(f"{weight.name} (missing)")
        elif not all(
            copy.shape == weight.shape and _holds(weight.part_of(copy), *part) for copy in copies for part in parts
        ):
            wrong.append(weight.name)
    if ranks.rank_in(ranks.world()) == 0:
        buffers = [(name, buffer) for name, buffer in module.named_buffers() if name in exported]
        wrong += [name for name, buffer in buffers if not _holds(exported[name], 0, buffer)]
    return wrong


def _holds(exported: torch.Tensor, start: int, own: torch.Tensor) -> bool:
    own = own.detach().reshape(-1)
    theirs = exported.detach().reshape(-1)[start : start + own.numel()]
    pairs = zip(theirs.split(CHUNK), own.split(CHUNK))
    return theirs.numel() == own.numel() and all(
        torch.allclose(left.float(), right.float().cpu(), rtol=0, atol=0, equal_nan=True) for left, right in pairs
    )
