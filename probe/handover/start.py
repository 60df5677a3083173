"""Starts a run from OLD's weights, as two releases may draw them otherwise. The trace says what was replaced."""

from __future__ import annotations

import contextlib
import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

import torch

from zeromatrix.protocol.changes import RESUMED
from zeromatrix.protocol.jobs import TrainingJob
from zeromatrix.protocol.trace import TensorInfo, paired_in_order

from .. import device
from ..audit.watcher import Watcher
from ..checkpoints.room import HEADROOM
from ..engines.layout import UnknownLayout
from ..engines.protocol import Engine
from ..engines.weights import NamedWeights
from ..tensors.views import CHUNK, checksum
from ..trace.recorder import Recorder
from ..trace.sketches import dtype_name, marks, sums_of
from .holdings import BeforeTheEngine, Holding, InTheEngine

INDEX, GENERATORS = " index", " generators"


class SameStart(Watcher):
    """Engines are numbered as they start. Each tensor has its own file, so that only one is in memory at a time."""

    def __init__(self, job: TrainingJob, rank: int, number: int, recorder: Recorder) -> None:
        self._job, self._rank, self._number, self._recorder = job, rank, number, recorder
        # torch's engines are seen only at their first forward pass, and a resumed script has its weights by then.
        is_too_late = RESUMED in job.changes and not job.uses_deepspeed
        self._leave_in, self._take_from = job.leave_in, "" if is_too_late else job.take_from

    def _file(self, folder: str, name: str, rank: int) -> Path:
        return Path(folder, f"start{self._number}", f"{rank}-{hashlib.sha256(name.encode()).hexdigest()[:16]}")

    def engine_starts(self, weights: NamedWeights) -> None:
        self._waits_for_the_engine = weights.is_split or not self._job.uses_deepspeed
        if (self._leave_in or self._take_from) and not self._waits_for_the_engine:
            self._hand_over(BeforeTheEngine(weights, self._rank))

    def _hand_over(self, holding: Holding) -> None:
        if self._leave_in:
            self._leave(holding)
        if self._take_from:
            self._take(holding)

    def _leave(self, holding: Holding) -> None:
        folder, index = self._leave_in, {}
        self._file(folder, INDEX, 0).parent.mkdir(exist_ok=True)
        has_room = sum(map(holding.size, holding.names)) * HEADROOM < shutil.disk_usage(folder).free
        for name in holding.names:
            whole = holding.read(name)
            if has_room and whole is not None and holding.saves(name):
                torch.save(whole, self._file(folder, name, holding.owner(name)))
                index[name] = list(whole.shape), checksum(whole)
        self._file(folder, INDEX, self._rank).write_text(json.dumps(index), encoding="utf-8")

    def _take(self, holding: Holding) -> None:
        folder = self._take_from
        index: dict[str, list[Any]] = {}
        for file in (self._file(folder, INDEX, rank) for rank in (0, self._rank)):
            index |= json.loads(file.read_bytes()) if file.exists() else {}
        present, names = set(holding.present), set(holding.names)
        files = {name: self._file(folder, name, holding.owner(name)) for name in holding.present if name in names}
        gone = {name: entry for name, entry in index.items() if name not in present}
        renamed = paired_in_order(
            {name: shape for name, (shape, _) in gone.items()},
            {name: holding.shape(name) for name, file in files.items() if not file.exists()},
        )
        for name in holding.names:
            file = self._file(folder, renamed.get(name, name), holding.owner(name))
            if not file.exists() or (present_value := holding.read(name)) is None:
                continue
            mark = [list(present_value.shape), checksum(present_value)]
            if mark == index.get(name):  # as for every weight that was loaded, which so need not be read again
                continue
            given = torch.load(file, map_location="cpu", weights_only=True)
            has_moved = name in renamed and mark in gone.values()
            if (
                present_value.shape == given.shape
                and not has_moved
                and not _same_but_for_rounding(present_value, given)
            ):
                holding.write(name, given)
                self._note(name, present_value, given)

    def _note(self, name: str, present_value: torch.Tensor, given: torch.Tensor) -> None:
        shown = name if self._number == 1 else f"{name} of engine {self._number}"
        sums = torch.stack([sums_of(value.reshape(-1).real) for value in (present_value, given)])
        self._recorder.note_replaced(
            TensorInfo(shown, list(present_value.shape), dtype_name(present_value.dtype)),
            marks(sums, [present_value.numel()] * 2),
        )

    def engine_started(self, engine: Engine) -> None:
        if (self._leave_in or self._take_from) and self._waits_for_the_engine:
            with contextlib.suppress(UnknownLayout):  # and then nothing is compared
                self._hand_over(InTheEngine(engine, self._rank))
        self._hand_over_generators()

    def _hand_over_generators(self) -> None:
        """Another initialisation also leaves the generators elsewhere. That is undone only where the seed is equal."""
        seed = str(torch.initial_seed())
        if self._leave_in:
            states = [seed, torch.get_rng_state(), device.generator_state()]
            self._file(self._leave_in, GENERATORS, 0).parent.mkdir(exist_ok=True)
            torch.save(states, self._file(self._leave_in, GENERATORS, self._rank))
        if self._take_from and (file := self._file(self._take_from, GENERATORS, self._rank)).exists():
            given: Any = torch.load(file, map_location="cpu", weights_only=True)
            if given[0] == seed and len(given[1]) == len(torch.get_rng_state()):
                torch.set_rng_state(given[1])
            if given[0] == seed and len(given[2]) == len(device.generator_state()):
                device.set_generator_state(given[2])


def _same_but_for_rounding(present_value: torch.Tensor, given: torch.Tensor) -> bool:
    if present_value.dtype == given.dtype and torch.equal(present_value, given):
        return True
    if not (present_value.is_floating_point() and given.is_floating_point()):
        return torch.equal(present_value, given.to(present_value))
    eps = max(4 * torch.finfo(torch.float32).eps, *(torch.finfo(value.dtype).eps for value in (present_value, given)))
    for mine, theirs in zip(*(value.reshape(-1).split(CHUNK) for value in (present_value, given))):
        typical = float(theirs.float().nan_to_num(0, 0, 0).abs().mean())
        if not torch.allclose(mine.float(), theirs.float(), rtol=eps, atol=eps * typical, equal_nan=True):
            return False
    return True
