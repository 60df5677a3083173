"""Every value that each trained weight has had, as a script may save an earlier one, such as its best."""

from __future__ import annotations

from collections import defaultdict

from ..audit.watcher import AuditedStep, Watcher
from ..tensors.views import SAMPLE_SIZE, checksum
from .fingerprints import fingerprints


class WeightHistory(Watcher):
    """It reads the audit's samples, which are of the whole weight however that is sharded."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}
        # The fingerprints of each weight after any step.
        self.trained: dict[str, set[int]] = defaultdict(set)
        # For each weight that has moved, a checksum of its exact first values.
        self.untrained: dict[str, int] = {}

    def step_ends(self, step: AuditedStep) -> None:
        if step.layout is None or step.masters_before is None or step.masters_after is None:
            return
        for weight, before, after in zip(step.layout.optimized, step.masters_before, step.masters_after):
            count = min(weight.size, SAMPLE_SIZE)
            self.sizes[weight.name] = weight.size
            if weight.name not in self.untrained and not before.equal(after):
                self.untrained[weight.name] = checksum(before[:count].float())
            if weight.name in self.untrained:
                self.trained[weight.name] |= fingerprints(after[:count].float())
