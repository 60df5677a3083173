"""The groups of ranks over which a model and its batches are split."""

from __future__ import annotations

from typing import NamedTuple

from ..tensors import ranks


class Mesh(NamedTuple):
    """Each is the group that this rank is in."""

    # They compute with the same parts of the same weights, on other samples or other stretches of a sequence.
    replicas: ranks.Group
    # Those among the replicas that share each sample.
    sequence: ranks.Group = None
    # They hold other parts of the same layers.
    tensor: ranks.Group = None
    # They hold other layers.
    pipeline: ranks.Group = None

    @property
    def degrees(self) -> dict[str, int]:
        """Each kind of model parallelism that is on, with its number of ranks."""
        counts = {kind: ranks.count(getattr(self, kind)) for kind in ("pipeline", "tensor", "sequence")}
        return {kind: count for kind, count in counts.items() if count > 1}

    @property
    def size(self) -> int:
        return ranks.count(self.replicas) * ranks.count(self.tensor) * ranks.count(self.pipeline)

    @property
    def leads_its_stage(self) -> bool:
        return not (ranks.rank_in(self.replicas) or ranks.rank_in(self.tensor))

    @property
    def leads_its_samples(self) -> bool:
        """True on one of the ranks that work on the same samples, and that one sees them enter the model."""
        return not any(map(ranks.rank_in, (self.sequence, self.tensor, self.pipeline)))
