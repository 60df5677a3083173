"""A module workload: `model()` and `batch()`, trained by the probe's own loop."""

import re
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zeromatrix.base.files import probe_folder
from zeromatrix.kinds.training import TrainingTask
from zeromatrix.matrix import ds_config
from zeromatrix.matrix.schema import TOLERANCES
from zeromatrix.model.records import Input, Result, Row
from zeromatrix.protocol.changes import FP32
from zeromatrix.protocol.jobs import ModuleJob
from zeromatrix.tasks.sources import Contents
from zeromatrix.tasks.task import PresentInput

if TYPE_CHECKING:
    from zeromatrix.probing.rig import Rig

HIDDEN_SIZE = re.compile(rb"hidden_size|transformers")


class ModuleTask(TrainingTask):
    kind = "module"

    @cached_property
    def module(self) -> Path:
        if self.section.module:
            return (self.matrix.root / self.section.module).resolve()
        return probe_folder() / "workloads" / f"{self.name}.py"

    @property
    def backend(self) -> str:
        return self.settings.backend or self.stack.accelerator.compile_backend

    @property
    def dtype(self) -> str:
        if FP32 in self.changes:
            return "fp32"
        return ds_config.stated_dtype(self.matrix.ds_configs[self.name]) or self.settings.dtype or "bf16"

    @property
    def tolerance(self) -> float:
        return self.settings.tolerance or TOLERANCES[self.dtype]

    @property
    def ds_config(self) -> dict[str, Any]:
        config = ds_config.for_cell(self.matrix.ds_configs[self.name], self.stage, self.dtype, self.own_world)
        return self.changes.of_config(config)

    @property
    def _steps_to_run(self) -> int:
        """A module's steps are micro-steps, and fewer ranks take more of those for the same batches."""
        return super()._steps_to_run * self.own_world // self.world

    @property
    def auto_sizes(self) -> list[str]:
        return ds_config.auto_sizes(self.matrix.ds_configs[self.name]) if self.section.module else []

    def inputs(self, contents: Contents) -> list[PresentInput]:
        """Format 1 gave an "auto" size DeepSpeed's default, which differs only for a model with a hidden size."""
        sized = bool(self.auto_sizes) and any(HIDDEN_SIZE.search(file.read_bytes()) for file in self.code(contents))
        auto = Input(
            workload=self.name, kind="setting", name='which sizes are "auto"', digest=" ".join(self.auto_sizes)
        )
        return [*super().inputs(contents), *([PresentInput(auto, sized)] if self.section.ds_config else [])]

    def code(self, contents: Contents) -> set[Path]:
        return contents.imported_by(self.module) if self.section.module else set()

    def facts(self, contents: Contents) -> dict[str, Any]:
        base = self.matrix.root if self.section.module else self.module.parent
        return {
            "backend": self.backend,
            "dtype": self.dtype,
            "steps": self.measured_steps,
            "timeout": self.timeout,
            "numerics": self.checks["numerics"],
            "tolerance": self.tolerance,
            "ds_config": self.ds_config,
            "files": contents.named(self.files(contents) | {self.module}, base, self.module.parent),
            **self.check_facts(),
        }

    def job(self, rig: "Rig") -> ModuleJob:
        return ModuleJob(
            **self.job_fields(rig),
            backend=self.backend,
            ds_config=ds_config.whole_numbers(self.ds_config),
            auto_sizes=self.auto_sizes,
            module=str(self.module),
            builtin=self.section.module is None,
            dtype=self.dtype,
            tolerance=self.tolerance,
        )

    def run(self, rig: "Rig") -> Result:
        result = self.train(rig, self.job(rig))
        return result.with_row(
            weight_error=next((check.figure for check in result.checks if check.name == "numerics"), None)
        )

    def described(self, row: Row) -> Row:
        return super().described(row).changed(backend=self.backend, dtype=self.dtype)

    def judged(self, result: Result) -> Result:
        # Format 1 didn't store it. A row that is current had this one, as it is part of the definition.
        return super().judged(result.with_row(tolerance=self.tolerance if self.checks["numerics"] else None))
