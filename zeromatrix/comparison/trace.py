"""A stored trace, opened. protocol/trace.py and docs/results.md give its form."""

import functools
import io
import zipfile
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from zeromatrix.model.records import Result, TraceFile
from zeromatrix.protocol.trace import HEADER, EngineHeader, TraceHeader

Array = NDArray[Any]
# The other tables have an entry for each step.
WHOLE_RUN_TABLES = ("start", "groups", "schedule", "calls", "pooled")
EPS = {"bfloat16": 2.0**-7, "float16": 2.0**-10}


@dataclass(frozen=True, eq=False)
class EngineTrace:
    header: EngineHeader
    tables: dict[str, Array]
    # The number of the step that the first entry of each table is of.
    first_step: int = 1

    @property
    def steps(self) -> int:
        return len(self.tables["draws"])

    def without_first(self, steps: int) -> "EngineTrace":
        tables = {name: table if name in WHOLE_RUN_TABLES else table[steps:] for name, table in self.tables.items()}
        header = replace(self.header, clipping=self.header.clipping[steps:], skipped=self.header.skipped[steps:])
        return EngineTrace(header, tables, self.first_step + steps)

    def pooled(self) -> "EngineTrace":
        """With the modules' outputs as sums over the first step's samples, in place of the first micro-batch's."""
        header = replace(self.header, calls=self.header.pooled_calls)
        return replace(self, header=header, tables={**self.tables, "calls": self.tables.get("pooled", np.empty(0))})

    @property
    def edit_factors(self) -> Array:
        """For each step, by how much the script itself changed the gradient's norm."""
        return self.tables.get("edit_factor", np.ones(self.steps))

    def scaled(self, factors: Array) -> "EngineTrace":
        """As if each step's loss had been multiplied by its factor."""
        loss, gradient = self.tables["loss"] * factors, self.tables["autograd_grad"] * factors[:, None, None]
        return replace(self, tables={**self.tables, "loss": loss, "autograd_grad": gradient})

    def moved_like(self, other: "EngineTrace", perturbed: "EngineTrace") -> "EngineTrace":
        """With the noise of another run of the same model: sketches are linear, so its movement can be added."""
        tables = dict(self.tables)
        for name in ("loss", "autograd_grad", "optimizer_grad", "update", "update_norms", "gradient_norms"):
            steps = min(len(trace.tables[name]) for trace in (self, other, perturbed))
            ours, before, after = (trace.tables[name][:steps] for trace in (self, other, perturbed))
            if ours.shape != before.shape:
                raise Damaged("the two differ both in their dtype and in their tensors")
            tables[name] = ours + after - before
        return replace(self, tables={**tables, "draws": self.tables["draws"][:steps]})

    def resumed_after(self, steps: int) -> "EngineTrace":
        """A resumed run counts its steps from 1, though they come after those of its checkpoint."""
        return replace(self, first_step=self.first_step + steps)


@dataclass(frozen=True, eq=False)
class Trace:
    header: TraceHeader
    engines: list[EngineTrace]
    # For each of `header.replaced`, the marks of its own value and of the one that it was given.
    replaced: Array
    # A row for each of `header.observations`.
    observed: Array


class Damaged(Exception):
    """Its message says why a trace can't be opened."""


@functools.lru_cache(16)
def opened(file: TraceFile) -> Trace:
    try:
        with np.load(io.BytesIO(file.read())) as archive:
            arrays = dict(archive)
        header = TypeAdapter(TraceHeader).validate_json(arrays[HEADER].tobytes())
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise Damaged(str(error)) from error
    engines = []
    for number, engine in enumerate(header.engines):
        tables = {name.partition("/")[2]: table for name, table in arrays.items() if name.startswith(f"{number}/")}
        engines.append(EngineTrace(engine, {name: _unwrapped(name, table) for name, table in tables.items()}))
    return Trace(header, engines, arrays["replaced"], arrays.get("observed", np.empty(0)))


def trace_of(result: Result) -> Trace | None:
    """None if it has none that can be opened. A comparison says why."""
    try:
        return opened(result.trace) if result.trace else None
    except Damaged:
        return None


def _unwrapped(name: str, table: Array) -> Array:
    table = table[0] if name in WHOLE_RUN_TABLES else table
    return table.astype(np.float64) if table.dtype == np.float32 else table


def rounding(*dtypes: str) -> float:
    """The relative distance up to which values of the coarsest of these dtypes count as equal."""
    return max([2e-5, *(EPS.get(dtype, 2.0**-3 if dtype.startswith("float8") else 0) for dtype in dtypes)])


def percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"
