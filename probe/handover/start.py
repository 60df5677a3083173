"""Starts a run from OLD's weights, as two releases may draw them otherwise. The trace says what was replaced."""

from __future__ import annotations

import hashlib
import json
import math
import shutil
from pathlib import Path
from typing import Any

import torch

from zeromatrix.protocol.jobs import TrainingJob
from zeromatrix.protocol.trace import TensorInfo, paired_in_order

from .. import device
from ..audit.watcher import Watcher
from ..checkpoints.room import HEADROOM
from ..engines.protocol import Engine
from ..engines.weights import NamedWeights, saved_buffers
from ..tensors.views import CHUNK, checksum
from ..trace.recorder import Recorder
from ..trace.sketches import dtype_name, marks, sums_of

INDEX, GENERATORS = " index", " generators"


class SameStart(Watcher):
    """Engines are numbered as they start. Each tensor has its own file, so that only one is in memory at a time."""

    def __init__(self, job: TrainingJob, rank: int, number: int, recorder: Recorder) -> None:
        self._job, self._rank, self._number, self._recorder = job, rank, number, recorder

    def _file(self, folder: str, name: str, rank: int) -> Path:
        return Path(folder, f"start{self._number}", f"{rank}-{hashlib.sha256(name.encode()).hexdigest()[:16]}")

    def _owner(self, weights: NamedWeights, name: str) -> int:
        """The rank whose tensor counts here: its own for an expert or a pipeline's layer, and else rank 0's."""
        return self._rank if weights.differs_by_rank(name) and not weights.is_sharded(name) else 0

    def engine_starts(self, weights: NamedWeights) -> None:
        if not (self._job.leave_in or self._job.take_from):
            return
        names = [*dict(weights.module.named_parameters()), *saved_buffers(weights.module)]
        # Every rank must help to gather a sharded one.
        names = [
            name
            for name in names
            if not weights.local(name).is_meta
            and (weights.is_sharded(name) or self._owner(weights, name) == self._rank)
        ]
        if self._job.leave_in:
            self._leave(weights, names)
        if self._job.take_from:
            self._take(weights, names)

    def _leave(self, weights: NamedWeights, names: list[str]) -> None:
        folder, index = self._job.leave_in, {}
        self._file(folder, INDEX, 0).parent.mkdir(exist_ok=True)
        size = sum(math.prod(weights.shape(name)) * weights.local(name).element_size() for name in names)
        has_room = size * HEADROOM < shutil.disk_usage(folder).free
        for name in names:
            whole = weights.read(name)
            if has_room and self._owner(weights, name) == self._rank:
                torch.save(whole, self._file(folder, name, self._rank))
                index[name] = list(whole.shape), checksum(whole)
        self._file(folder, INDEX, self._rank).write_text(json.dumps(index), encoding="utf-8")

    def _take(self, weights: NamedWeights, names: list[str]) -> None:
        folder = self._job.take_from
        index: dict[str, list[Any]] = {}
        for file in (self._file(folder, INDEX, rank) for rank in (0, self._rank)):
            index |= json.loads(file.read_bytes()) if file.exists() else {}
        present = {*dict(weights.module.named_parameters()), *saved_buffers(weights.module)}
        gone = {name: entry for name, entry in index.items() if name not in present}
        renamed = paired_in_order(
            {name: shape for name, (shape, _) in gone.items()},
            {name: weights.shape(name) for name in names if name not in index},
        )
        for name in names:
            file = self._file(folder, renamed.get(name, name), self._owner(weights, name))
            if not file.exists():
                continue
            own, given = weights.read(name), torch.load(file, map_location="cpu", weights_only=True)
            has_moved = name in renamed and [list(own.shape), checksum(own)] in gone.values()
            if own.shape == given.shape and not has_moved and not _same_but_for_rounding(own, given):
                weights.write(name, given)
                self._note(name, own, given)

    def _note(self, name: str, own: torch.Tensor, given: torch.Tensor) -> None:
        shown = name if self._number == 1 else f"{name} of engine {self._number}"
        sums = torch.stack([sums_of(each.reshape(-1).real) for each in (own, given)])
        self._recorder.note_replaced(
            TensorInfo(shown, list(own.shape), dtype_name(own.dtype)), marks(sums, [own.numel()] * 2)
        )

    def engine_started(self, engine: Engine) -> None:
        """Another initialisation also leaves the generators elsewhere. That is undone only where the seed is equal."""
        seed = str(torch.initial_seed())
        if self._job.leave_in:
            states = [seed, torch.get_rng_state(), device.generator_state()]
            torch.save(states, self._file(self._job.leave_in, GENERATORS, self._rank))
        if self._job.take_from and (file := self._file(self._job.take_from, GENERATORS, self._rank)).exists():
            given: Any = torch.load(file, map_location="cpu", weights_only=True)
            if given[0] == seed and len(given[1]) == len(torch.get_rng_state()):
                torch.set_rng_state(given[1])
            if given[0] == seed and len(given[2]) == len(device.generator_state()):
                device.set_generator_state(given[2])


def _same_but_for_rounding(own: torch.Tensor, given: torch.Tensor) -> bool:
    if own.dtype == given.dtype and torch.equal(own, given):
        return True
    if not (own.is_floating_point() and given.is_floating_point()):
        return torch.equal(own, given.to(own))
    eps = max(4 * torch.finfo(torch.float32).eps, *(torch.finfo(each.dtype).eps for each in (own, given)))
    for mine, theirs in zip(*(each.reshape(-1).split(CHUNK) for each in (own, given))):
        typical = float(theirs.float().nan_to_num(0, 0, 0).abs().mean())
        if not torch.allclose(mine.float(), theirs.float(), rtol=eps, atol=eps * typical, equal_nan=True):
            return False
    return True
