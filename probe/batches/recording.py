"""What a run records of its batches, or is given of another's. Each rank has a file."""

from __future__ import annotations

import pickle
from dataclasses import replace
from pathlib import Path

from zeromatrix.protocol.jobs import ScriptJob

from ..base.stops import NotMeasured, describe
from .at_calls import AtCalls
from .at_loaders import AtLoaders
from .regrouping import Epoch, Stream, regrouped

# Among the numbers of the datasets.
CALLS = -1


class Recording:
    """Make it before the script starts."""

    def __init__(self, job: ScriptJob, rank: int) -> None:
        self._job, self._rank = job, rank
        self._loaders = AtLoaders(self._given if job.changes.regrouping else None)
        self.calls = AtCalls((self._given(CALLS) or Stream([Epoch()])) if job.changes.regrouping else None)

    def _given(self, number: int) -> Stream | None:
        """It is read only once the script has defined the classes of its samples."""
        files = sorted(Path(self._job.batches).glob(f"{number}-*"), key=lambda file: int(file.name.rpartition("-")[2]))
        by_rank = [pickle.loads(file.read_bytes()) for file in files]
        return regrouped(by_rank, min(self._rank, len(by_rank) - 1), self._job.changes) if by_rank else None

    @property
    def has_replayed(self) -> bool:
        return self._loaders.has_replayed or self.calls.has_replayed

    def leave(self, batches_per_step: dict[int, int]) -> None:
        """`batches_per_step` is by the id of each dataset that the steps took from."""
        if self._job.changes.regrouping:
            return
        counts = {self._loaders.number_of(key): count for key, count in batches_per_step.items()}
        streams = {
            number: replace(stream, batches_per_step=counts[number])
            for number, stream in self._loaders.streams.items()
            if number in counts
        }
        try:
            for number, stream in (streams or {CALLS: self.calls.stream}).items():
                Path(self._job.batches, f"{number}-{self._rank}").write_bytes(pickle.dumps(stream))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise NotMeasured(f"the script's samples can't be recorded: {describe(error)}") from error
