"""What the orchestrator and the probe say to each other. Both load this file, so it uses the standard library alone."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

NO_BACKEND = "none"
DS_REPORT = "ds_report.txt"
# A run has settled if Dynamo traced nothing in this many steps at its end.
SETTLED_STEPS = 3
# Errors that a stack raises, but that are the fault of the machine or of matrix.yaml.
NOT_THE_STACK = re.compile(
    r"No space left on device|Disk quota exceeded|address already in use|EADDRINUSE|InvalidCxxCompiler"
    r"|No working C\+\+ compiler|Failed to find C compiler|Command '\['which', '[^']*'\]' returned"
    r"|Ninja is required|c\+\+: not found"
    r"|Python\.h: No such file|can't allocate memory|^MemoryError|zeromatrix: can't start|InvalidBackend"
    r"|We couldn't connect to 'http|LocalEntryNotFoundError|GatedRepoError|You are trying to access a gated repo",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class CheckSpec:
    """A check's code is the file of its name in checks/."""

    # Raise it when the check judges differently: its older passes then show as not checked.
    version: int
    # The phase of a row that fails it.
    phase: str
    kinds: tuple[str, ...] = ("module", "script")
    # If not, it runs after the measured engine has been freed.
    needs_engine: bool = True
    # It trains again or writes a checkpoint, where the others only watch the measured steps.
    is_slow: bool = False


# The first that fails gives the row its error.
CHECKS = {
    "numerics": CheckSpec(1, "numerics", kinds=("module",), needs_engine=False, is_slow=True),
    "gradients": CheckSpec(1, "numerics"),
    "update": CheckSpec(1, "numerics"),
    "replicas": CheckSpec(1, "numerics"),
    "settings": CheckSpec(1, "numerics", kinds=("script",), needs_engine=False, is_slow=True),
    "leak": CheckSpec(1, "train"),
    "export": CheckSpec(1, "checkpoint", is_slow=True),
    "resume": CheckSpec(1, "checkpoint", is_slow=True),  # last, as it ends the measured engine
}


@dataclass(frozen=True)
class Device:
    name: str
    device_type: str
    comm_backends: list[str]
    imports: list[str]
    hip: bool


@dataclass(frozen=True)
class Job:
    # The module of tasks/ that runs it.
    task: str
    accelerator: Device
    ranks: int

    def dumps(self) -> str:
        return json.dumps({"class": type(self).__name__, **asdict(self)})

    @staticmethod
    def loads(text: str) -> Job:
        fields = json.loads(text)
        job: Job = globals()[fields.pop("class")](**{**fields, "accelerator": Device(**fields["accelerator"])})
        return job


@dataclass(frozen=True)
class TrainingJob(Job):
    root: str
    stage: int
    steps: int
    backend: str
    checks: list[str]
    # In an upgrade, the folder in which OLD leaves its first weights and its checkpoint, and from which NEW takes them.
    leave_in: str
    take_from: str


# They are reported as checks are, but are no part of a row's status.
LEFT_CHECKPOINT, TAKEN_CHECKPOINT = "the checkpoint for the next stack", "the last stack's checkpoint"


@dataclass(frozen=True)
class ModuleJob(TrainingJob):
    module: str
    builtin: bool
    dtype: str
    tolerance: float
    ds_config: dict[str, Any]
    # The keys of `zero_optimization` that were "auto", and follow from the model's hidden size.
    auto_sizes: list[str]


@dataclass(frozen=True)
class ScriptJob(TrainingJob):
    """Its `backend` is used only if the script doesn't compile."""

    command: list[str]
    variables: dict[str, str]
    scratch: str


@dataclass(frozen=True)
class ForkServerJob(Job):
    # The descriptor of the socket on which it gets its orders.
    channel: int
    backend: str


LONGEST_MESSAGE = 1 << 16


@dataclass(frozen=True)
class OpsJob(Job):
    # Empty to list the ops.
    op: str


@dataclass(frozen=True)
class UnitJob(Job):
    tests: str
    paths: list[str]
    keywords: list[str]
    done: list[str]


@dataclass(frozen=True)
class FeaturesJob(Job):
    backend: str
    only: dict[str, list[str]]
    builds: bool
    cases: list[str]
    # A Trial on each line, with its name. It outlives a job that crashes or hangs.
    journal: str


# The symptoms of a trial that took its processes with it.
CRASH, HANG = "crash", "hang"
FEATURES_REPORT = "features.json"


@dataclass(frozen=True)
class Trial:
    """How one small training of the features suite ended."""

    status: Literal["passed", "failed", "error", "unsupported"]
    # Equal for trials that went wrong in the same way: what was off, or where an exception was raised.
    symptom: str = ""
    error: str = ""
    figure: float | None = None
    raised: bool = False

    def is_like(self, other: Trial) -> bool:
        return (self.status, self.symptom) == (other.status, other.symptom)


@dataclass(frozen=True)
class CaseLine:
    name: str
    status: str
    cause: str
    figure: float | None
    error: str
    # On the smallest case of each cause.
    script: str


@dataclass(frozen=True)
class FeaturesReport:
    cases: list[CaseLine]
    # The pairs of values that the stack offers, and those of them that no passed case holds.
    pairs: int
    unproven: int


@dataclass(frozen=True)
class Outcome:
    """One rank's answer to one check."""

    status: Literal["passed", "failed", "error", "skipped"]
    figure: float | None = None
    limit: float | None = None
    detail: str = ""
    # It ended in an exception, not in a figure.
    crashed: bool = False


def worst(outcomes: list[Outcome]) -> Outcome:
    order = ("failed", "error", "skipped", "passed")
    return min(outcomes, key=lambda outcome: (order.index(outcome.status), -(outcome.figure or 0)))


@dataclass(frozen=True)
class Step:
    """One optimizer step of the trajectory. A figure that is unknown or not finite is None."""

    number: int
    rates: list[float]
    seconds: float
    memory_mb: float
    loss: float | None = None
    grad_norm: float | None = None
    used_norm: float | None = None
    update_norm: float | None = None
    held_mb: float | None = None


@dataclass(frozen=True)
class Conditions:
    """What one rank's trajectory started from and ran under."""

    weights: str = ""
    # For each input of the model, a projection and a norm at every step.
    data: dict[str, list[float]] = field(default_factory=dict)
    # For every step, a mark of the random numbers that the model drew, or 0 if it drew none.
    random: list[int] = field(default_factory=list)
    # As JSON, by their key in a ds_config.
    settings: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class BreakLine:
    kind: str
    owner: str
    file: str
    function: str
    line: int
    reason: str
    source: str
    count: int = 0
    hint: str = ""
    dynamo_id: str = ""
    library: str = ""
    called_from: str = ""


@dataclass(frozen=True)
class Compiling:
    dynamo_breaks: int
    graphs: int
    # Those that hold some of the model, and not only ZeRO's own hooks.
    model_graphs: int
    settled: bool | None
    seconds: float
    breaks: list[BreakLine]
    # What the backend raised, where Dynamo went on without it.
    backend_error: str


@dataclass(frozen=True)
class Trained:
    """The measured steps are over."""

    step_seconds: float
    peak_memory_mb: int
    compiling: Compiling | None
    trajectory: list[Step]
    conditions: Conditions = field(default_factory=Conditions)


@dataclass
class RankState:
    """A rank rewrites its state at every change, so that a crash or a hang still says where it was."""

    beat: int = 0
    phase: str = "import"
    doing: str = "starting"
    status: Literal["passed", "failed", "error"] | None = None
    error: str = ""
    ended: float | None = None
    # The versions and the settings that really ran, by the name of their column.
    facts: dict[str, str] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    # The JIT op that is being built.
    building: str = ""
    devices_seen: int | None = None
    # The digest of each file that was imported from outside the environment.
    imports: dict[str, str] = field(default_factory=dict)
    trained: Trained | None = None
    # The stage of a script's engine, where it is not the cell's.
    other_stage: int | None = None
    # The tensors that would have started otherwise than on the last stack.
    replaced: list[str] = field(default_factory=list)
    checks: dict[str, Outcome] = field(default_factory=dict)
    # The checks that this rank has come to the end of, well or not.
    checks_ended: int = 0
    # The running check or test.
    item: str = ""
    # Whether that item may start a compiler, where the task knows.
    compiles: bool | None = None
    # Each op or file of a suite, with what is wrong with it.
    objections: dict[str, str] = field(default_factory=dict)


def state_file(rank: int) -> str:
    return f"rank{rank}.json"


def source_digest(source: bytes) -> str:
    """A hash of a program that ignores a byte-order mark and the kind of line ending."""
    return hashlib.sha256(source.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")).hexdigest()
