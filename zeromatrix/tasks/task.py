"""Sessions, and the tasks in them: one task gives one row."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import zeromatrix
from zeromatrix.matrix import ds_config, schema
from zeromatrix.matrix.load import Matrix
from zeromatrix.model.records import Key
from zeromatrix.tasks.stack import Stack, Steps, nearest, steps_of

TOLERANCES = {"bf16": 0.05, "fp16": 0.05, "fp32": 0.005}
DEFAULT_STEPS, DEFAULT_TIMEOUT = 8, 1800


def probe_folder() -> Path:
    package = Path(zeromatrix.__file__).resolve().parent
    return package / "_probe" if (package / "_probe").is_dir() else package.parent / "probe"


@dataclass(frozen=True)
class Session:
    stack: Stack
    stage: int | None = None
    suite: str = ""
    default: bool = False

    def key(self, workload: str) -> Key:
        return Key(self.stack.accelerator.name, self.stack.name, self.stage, workload)

    @property
    def family(self) -> str:
        return self.key(self.suite).family

    @property
    def name(self) -> str:
        return self.key(self.suite).session


@dataclass(frozen=True)
class Task:
    """A workload in a cell, or a part of a suite."""

    matrix: Matrix
    session: Session
    name: str

    @property
    def stack(self) -> Stack:
        return self.session.stack

    @property
    def key(self) -> Key:
        return self.session.key(self.name)

    @property
    def workload(self) -> schema.Workload | None:
        return None if self.session.suite else self.matrix.workloads[self.name]

    @property
    def unit(self) -> schema.Unit | None:
        return self.stack.settings.unit if self.session.suite == "unit" else None

    @property
    def ops(self) -> schema.Ops:
        return self.stack.settings.ops or schema.Ops()

    @property
    def _levels(self) -> list[object]:
        return [self.workload or self.unit, *self.stack.levels]

    @property
    def env(self) -> dict[str, str | None]:
        return {name: value for level in reversed(self._levels) for name, value in getattr(level, "env", {}).items()}

    @property
    def ranks(self) -> int:
        return 1 if self.session.suite == "ops" else int(nearest(self._levels, "ranks", 1))

    @property
    def devices(self) -> int:
        return 0 if self.stack.accelerator.find is None or self.key[2:] == (None, "hipify") else self.ranks

    @property
    def steps(self) -> Steps:
        own = self.workload or self.unit
        added = [
            tuple(each for each in step if each.requirement.package(self.matrix.root) not in self.stack.swapped_names)
            for step in steps_of(own.install if own else [])
        ]
        return (*self.stack.steps, *filter(None, added))

    @property
    def module(self) -> Path:
        assert self.workload is not None
        if self.workload.module:
            return (self.matrix.root / self.workload.module).resolve()
        return probe_folder() / "workloads" / f"{self.name}.py"

    @cached_property
    def training(self) -> dict[str, Any]:
        """A workload's settings, as the probe takes them."""
        assert self.workload is not None and self.session.stage is not None
        own, levels = self.matrix.ds_configs[self.name], self._levels
        dtype = ds_config.stated_dtype(own) or nearest(levels, "dtype", "bf16")
        return {
            "backend": nearest(levels, "backend", self.stack.accelerator.compile_backend),
            "dtype": dtype,
            "steps": nearest(levels, "steps", DEFAULT_STEPS),
            "timeout": nearest(levels, "timeout", DEFAULT_TIMEOUT),
            "numerics": nearest(levels, "numerics", True),
            "tolerance": nearest(levels, "tolerance", TOLERANCES[dtype]),
            "ds_config": ds_config.for_cell(own, self.session.stage, dtype),
        }
