"""What the probe measures of a training."""

from __future__ import annotations

from dataclasses import dataclass, field

from zeromatrix.protocol.trace import ModuleCall

# A run has settled if Dynamo traced nothing in this many steps at its end.
SETTLED_STEPS = 3


@dataclass(frozen=True)
class RankStep:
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


@dataclass
class InputMarks:
    """One input of the model. Each list has an entry for every step, which is a sum over this rank's samples."""

    are_tokens: bool
    sizes: list[int] = field(default_factory=list)
    checksums: list[int] = field(default_factory=list)
    bags: list[list[float]] = field(default_factory=list)


@dataclass(frozen=True)
class PooledCall:
    call: ModuleCall
    # Of its input and of its output, summed over this rank's samples of the first step.
    sketches: list[list[float]]


@dataclass(frozen=True)
class RankTrace:
    """What one rank adds to an engine's trace."""

    inputs: dict[str, InputMarks]
    # For every step, a mark of the random numbers that the model drew, or 0 if it drew none.
    draws: list[int]
    pooled: list[PooledCall] = field(default_factory=list)
    # For every step but the last, the loss that the framework would log, where it keeps one of its own.
    logged: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class SampleToken:
    """One position of the sample that `--show-sample` prints."""

    token: str
    is_padding: bool
    # The number of its sample in a packed row.
    sample: int
    # Whether the model is trained to predict this token.
    is_learned: bool
    # What it is trained to predict here. None where the position is not trained.
    target: str | None
    # Relative to the largest in the row. None also where it is not known.
    weight: float | None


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
    trajectory: list[RankStep]
    # The engine's, as JSON, by their key in a ds_config.
    settings: dict[str, str] = field(default_factory=dict)
    traces: list[RankTrace] = field(default_factory=list)
