"""Starts NEW from OLD's weights, as two releases may initialise one model differently."""

from __future__ import annotations

import hashlib
import shutil
from pathlib import Path
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator

from zeromatrix.protocol.jobs import TrainingJob

from ..base.reporter import Reporter
from ..checkpoint import HEADROOM
from ..engine_state import saved_buffers


class SameStart:
    """Engines are numbered as they start. Each tensor has its own file, so that only one is in memory at a time."""

    def __init__(self, job: TrainingJob, reporter: Reporter) -> None:
        self._job, self._reporter = job, reporter
        self._engines = 0

    def _file(self, folder: str, name: str, rank: int) -> Path:
        return Path(folder, f"start{self._engines}", f"{rank}-{hashlib.sha256(name.encode()).hexdigest()[:16]}.pt")

    def engine_starts(self, model: torch.nn.Module, is_split: bool) -> None:
        """Leaves or takes the first weights. `is_split` says that the ranks hold different parts of the model."""
        self._engines += 1
        if not (self._job.leave_in or self._job.take_from):
            return
        tensors = {**dict(model.named_parameters()), **saved_buffers(model)}
        shards = {name: getattr(tensor, "ds_tensor", tensor).data for name, tensor in tensors.items()}
        # The engine gives every rank the rest from rank 0.
        own = {
            name: shard
            for name, shard in shards.items()
            if not shard.is_meta and (is_split or self._reporter.rank == 0 or _differs_by_rank(tensors[name]))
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

    def engine_started(self) -> None:
        """Another initialisation also leaves the generators elsewhere. That is undone only where the seed is equal."""
        if not (self._job.leave_in or self._job.take_from):
            return
        accelerator, name = get_accelerator(), " generators"
        if self._job.leave_in:
            self._save(name, [str(torch.initial_seed()), torch.get_rng_state(), accelerator.get_rng_state()])
        given = self._load(name) if self._job.take_from else None
        if given and given[0] == str(torch.initial_seed()):
            if len(given[1]) == len(torch.get_rng_state()):
                torch.set_rng_state(given[1])
            if len(given[2]) == len(accelerator.get_rng_state()):
                accelerator.set_rng_state(given[2])

    def _save(self, name: str, value: Any) -> None:
        file = self._file(self._job.leave_in, name, self._reporter.rank)
        file.parent.mkdir(exist_ok=True)
        torch.save(value, file)

    def _load(self, name: str) -> Any:
        file = self._file(self._job.take_from, name, self._reporter.rank)
        return torch.load(file, map_location="cpu", weights_only=True) if file.exists() else None


def _differs_by_rank(tensor: torch.Tensor) -> bool:
    """A shard under `zero.Init`, or an expert's weight."""
    return hasattr(tensor, "ds_tensor") or getattr(tensor, "allreduce", True) is False
