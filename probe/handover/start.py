"""Starts NEW from OLD's weights, as two releases may initialise one model differently."""

from __future__ import annotations

import hashlib
import shutil
from pathlib import Path
from typing import Any

import torch

from zeromatrix.protocol.jobs import TrainingJob

from .. import device
from ..audit.watcher import Watcher
from ..base.reporter import Reporter
from ..checkpoints.room import HEADROOM
from ..engines.protocol import Engine
from ..engines.weights import NamedWeights, saved_buffers


class SameStart(Watcher):
    """Engines are numbered as they start. Each tensor has its own file, so that only one is in memory at a time."""

    def __init__(self, job: TrainingJob, reporter: Reporter, number: int) -> None:
        self._job, self._reporter, self._number = job, reporter, number

    def _file(self, folder: str, name: str, rank: int) -> Path:
        return Path(folder, f"start{self._number}", f"{rank}-{hashlib.sha256(name.encode()).hexdigest()[:16]}.pt")

    def engine_starts(self, weights: NamedWeights) -> None:
        """Leaves or takes the first weights."""
        if not (self._job.leave_in or self._job.take_from):
            return
        names = [*dict(weights.module.named_parameters()), *saved_buffers(weights.module)]
        own = {
            name: weights.local(name)
            for name in names
            if not weights.local(name).is_meta and (self._reporter.rank == 0 or weights.differs_by_rank(name))
        }
        if self._job.leave_in:
            self._leave(own)
        if self._job.take_from:
            self._take(own)

    def _leave(self, tensors: dict[str, torch.Tensor]) -> None:
        size = sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())
        if size * self._job.ranks * HEADROOM < shutil.disk_usage(self._job.leave_in).free:
            for name, tensor in tensors.items():
                self._save(name, tensor.to("cpu", copy=True))

    def _take(self, tensors: dict[str, torch.Tensor]) -> None:
        replaced = []
        for name, tensor in tensors.items():
            given = self._load(name)
            if given is not None and given.shape == tensor.shape and not torch.equal(given.to(tensor), tensor):
                tensor.copy_(given)
                replaced.append(name)
        self._reporter.publish(replaced=[*self._reporter.state.replaced, *replaced])

    def engine_started(self, engine: Engine) -> None:
        """Another initialisation also leaves the generators elsewhere. That is undone only where the seed is equal."""
        if not (self._job.leave_in or self._job.take_from):
            return
        name = " generators"
        if self._job.leave_in:
            self._save(name, [str(torch.initial_seed()), torch.get_rng_state(), device.generator_state()])
        given = self._load(name) if self._job.take_from else None
        if given and given[0] == str(torch.initial_seed()):
            if len(given[1]) == len(torch.get_rng_state()):
                torch.set_rng_state(given[1])
            if len(given[2]) == len(device.generator_state()):
                device.set_generator_state(given[2])

    def _save(self, name: str, value: Any) -> None:
        file = self._file(self._job.leave_in, name, self._reporter.rank)
        file.parent.mkdir(exist_ok=True)
        torch.save(value, file)

    def _load(self, name: str) -> Any:
        file = self._file(self._job.take_from, name, self._reporter.rank)
        return torch.load(file, map_location="cpu", weights_only=True) if file.exists() else None
