"""A training run whose measured steps are over: what the checks are asked about."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .protocol import TrainingJob
from .reporter import Reporter
from .workload import Workload


@dataclass
class Training:
    job: TrainingJob
    reporter: Reporter
    engine: Any
    workload: Workload | None = None

    def free_engine(self) -> None:
        if self.engine is not None:
            self.engine.destroy()
            self.engine = None
