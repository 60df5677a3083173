"""The records that are stored, merged and judged."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict

from zeromatrix.base.errors import Exit
from zeromatrix.protocol import stages
from zeromatrix.protocol.adaptations import Obstacles
from zeromatrix.protocol.blame import StopCause
from zeromatrix.protocol.checks import CheckCause
from zeromatrix.protocol.measurements import SampleToken
from zeromatrix.protocol.stages import Stage

Status = Literal["passed", "failed", "xfailed", "error", "skipped"]
TrialKind = Literal["", "with", "bisect", "upgrade"]
# The parts of a suite that run in another's session.
SESSION_OF = {"hipify": "ops"}
PARITY = "parity"
# The condition that names a script's own stage or engine, also where the run stopped because of it.
STAGE = "zero_optimization.stage"


class StackId(NamedTuple):
    accelerator: str
    name: str

    def __str__(self) -> str:
        return f"{self.accelerator}/{self.name}"


class Slot(NamedTuple):
    """Where a row stands within its stack. The rows of two stacks pair by it."""

    is_suite: bool
    column: int
    workload: str


class Key(NamedTuple):
    """A suite's row has no stage, and the name of its kind in place of a workload.

    A row of the parity suite is of one cell, and has that too: `parity:WORKLOAD:zero2`.
    """

    accelerator: str
    stack: str
    stage: Stage | None
    workload: str

    @property
    def is_suite(self) -> bool:
        return self.stage is None

    @property
    def suite(self) -> str:
        return self.workload.partition(":")[0] if self.is_suite else ""

    @property
    def parity(self) -> "Key":
        """The parity row of this cell."""
        return self._replace(stage=None, workload=f"{PARITY}:{self.workload}:{stages.word(self.stage)}")

    @property
    def cell(self) -> "Key":
        """The cell that a parity row is of; for any other row, its own key."""
        parts = re.fullmatch(rf"{PARITY}:(.+):(?:zero)?(\d|ddp|fsdp2)", self.workload) if self.is_suite else None
        return self._replace(stage=stages.parsed(parts[2]), workload=parts[1]) if parts else self

    @property
    def stack_id(self) -> StackId:
        return StackId(self.accelerator, self.stack)

    @property
    def slot(self) -> Slot:
        return Slot(self.is_suite, stages.position(self.stage), self.workload)

    @property
    def order(self) -> tuple[StackId, Slot]:
        return self.stack_id, self.slot

    @property
    def family(self) -> str:
        part = SESSION_OF.get(self.suite, self.suite) if self.is_suite else stages.word(self.stage)
        return f"{self.accelerator}-{part}"

    @property
    def session(self) -> str:
        return f"{self.family}({self.stack})"

    @property
    def column(self) -> str:
        if self.suite == PARITY:
            return f"{self.cell.column} {PARITY}"
        return self.workload if self.is_suite else stages.label(self.stage)

    def __str__(self) -> str:
        if self.suite == PARITY:
            return f"{self.session} {self.cell.workload} at {self.cell.column}"
        return self.session if self.family.endswith(f"-{self.workload}") else f"{self.session} {self.workload}"


class Absence(Enum):
    """Why a row stands in for a measurement. Such a row is never stored."""

    INSTALLED = "installed, not run"
    OUT_OF_DATE = "out of date"
    MISSING = "missing"


R = TypeVar("R", bound="Record")


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    def changed(self: R, **fields: Any) -> R:
        return self if fields.items() <= vars(self).items() else self.model_copy(update=fields)


class Row(Record):
    accelerator: str
    stack: str
    stage: Stage | None = None
    workload: str
    status: Status
    phase: str = ""
    error: str = ""
    torch: str = ""
    deepspeed: str = ""
    ipex: str = ""
    breaks: int | None = None
    dynamo_breaks: int | None = None
    graphs: int | None = None
    recompiles: int | None = None
    skipped_frames: int | None = None
    settled: bool | None = None
    weight_error: float | None = None
    seconds: float | None = None
    run: str = ""
    started: str = ""
    definition: str = ""
    device: str = ""
    ranks: int | None = None
    backend: str = ""
    dtype: str = ""
    steps: int | None = None
    compile_seconds: float | None = None
    step_seconds: float | None = None
    peak_memory_mb: int | None = None
    note: str = ""
    trial: TrialKind = ""
    kind: str = ""
    optimizer_steps: int | None = None
    tolerance: float | None = None
    model_graphs: int | None = None
    compile_error: str = ""
    not_checked: str = ""
    nodes: int | None = None
    # The rest is in no table that users read.
    base_stack: str = ""
    base_definition: str = ""
    # The part of `note` that was measured; matrix.yaml gives the rest.
    remarks: str = ""
    # What its run tried to change outside itself, other than files. `note` has it too.
    discarded: str = ""
    cause: StopCause = ""
    absence: Absence | None = None

    @classmethod
    def of(cls, key: Key, status: Status, **fields: Any) -> "Row":
        return cls(**key._asdict(), status=status, **fields)

    @property
    def key(self) -> Key:
        return Key(self.accelerator, self.stack, self.stage, self.workload)

    @property
    def base_key(self) -> Key:
        """For a trial, the key of the row that it varies."""
        return self.key._replace(stack=self.base_stack or self.stack)

    @property
    def compiled(self) -> bool | None:
        """Whether any of the model was; None where nothing was meant to be, or the run didn't get that far."""
        graphs = self.graphs if self.model_graphs is None else self.model_graphs
        return None if graphs is None else graphs > 0

    def public(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ROW_COLUMNS}


INNER_FIELDS = ("base_stack", "base_definition", "remarks", "discarded", "cause", "absence")
ROW_COLUMNS = [name for name in Row.model_fields if name not in INNER_FIELDS]


class Part(Record):
    """Belongs to the row of that workload in the same run."""

    workload: str


class Break(Part):
    kind: Literal["break", "skipped_frame", "recompile"]
    owner: str
    file: str
    function: str
    line: int
    count: int
    reason: str = ""
    source: str = ""
    hint: str = ""
    dynamo_id: str = ""
    # For a break outside the user's code: whose it is, and the user's FILE:LINE that led there.
    library: str = ""
    called_from: str = ""


class Item(Part):
    """One test, op, hipified file, case or axis of a suite."""

    name: str
    status: Literal[
        "passed", "warning", "failed", "xfailed", "error", "skipped", "built", "incompatible", "unsupported"
    ]
    error: str = ""
    seconds: float | None = None
    # Of a case, the features that fail it. Of an axis, its `Reason`.
    cause: str = ""
    figure: float | None = None
    # A stand-alone program that shows the cause.
    script: str = ""
    # An axis's first difference, as JSON.
    difference: str = ""


class Check(Part):
    name: str
    status: Status | Literal["warning"]
    figure: float | None = None
    limit: float | None = None
    detail: str = ""
    # The phase that it gives its row, if it is the one that fails.
    phase: str = ""
    version: int = 1
    cause: CheckCause = ""
    # Lines of text that draw what is wrong.
    picture: str = ""

    @property
    def is_unanswered(self) -> bool:
        """It applies, and was skipped."""
        return self.status == "skipped" and self.cause != "does not apply"


class Step(Part):
    """One optimizer step of the trajectory."""

    step: int
    loss: float | None = None
    grad_norm: float | None = None
    used_norm: float | None = None
    update_norm: float | None = None
    # One rate for each parameter group, separated by spaces.
    lr: str = ""
    seconds: float | None = None
    memory_mb: float | None = None
    # What stays between steps. It is exact on a CPU too, where the peak is not; steps.csv leaves it out.
    held_mb: float | None = None


class Condition(Part):
    """A setting, what the run was handed, a note, its ending or an adaptation. In format 2, also what a trace holds."""

    kind: Literal["weights", "data", "random", "setting", "handover", "note", "ending", "adaptation"]
    name: str = ""
    value: str = ""


class Input(Part):
    """What a run depended on that is not the same on every machine, or is known only once it has run."""

    kind: Literal[
        "variable", "secret", "ignored files", "project file", "local file", "environment", "branch", "tag", "setting"
    ]
    name: str
    digest: str = ""


@dataclass(frozen=True)
class TraceFile:
    """A trace's bytes, read only for a comparison. `read` raises OSError or ValueError if they are damaged."""

    sha256: str
    read: Callable[[], bytes] = field(compare=False)


class Result(NamedTuple):
    row: Row
    breaks: Sequence[Break] = ()
    items: Sequence[Item] = ()
    checks: Sequence[Check] = ()
    inputs: Sequence[Input] = ()
    steps: Sequence[Step] = ()
    conditions: Sequence[Condition] = ()
    trace: TraceFile | None = None
    # For `--show-sample`. It is private, and never stored.
    sample: Sequence[SampleToken] = ()
    # For the next try at starting its script, and not stored.
    obstacles: Obstacles = Obstacles()

    @property
    def applying_checks(self) -> list[Check]:
        """Nothing is said of the others."""
        return [check for check in self.checks if check.cause != "does not apply"]

    def conditions_of(self, kind: str) -> dict[str, str]:
        return {condition.name: condition.value for condition in self.conditions if condition.kind == kind}

    def with_row(self, **fields: Any) -> "Result":
        return self._replace(row=self.row.changed(**fields))


def breaking_lines(breaks: Iterable[Break]) -> set[tuple[str, str, int]]:
    return {
        (graph_break.owner, graph_break.file, graph_break.line)
        for graph_break in breaks
        if graph_break.kind != "recompile"
    }


def exit_code(rows: Iterable[Row]) -> Exit:
    statuses = {row.status for row in rows} - {"skipped"}
    if "failed" in statuses:
        return Exit.FAILED
    return Exit.UNKNOWN if "error" in statuses or not statuses else Exit.PASSED
