"""What trains a cell's model: DeepSpeed at a ZeRO stage, or one of torch's own engines."""

from __future__ import annotations

from typing import Final, Literal, Union

DDP: Final = "ddp"
FSDP2: Final = "fsdp2"
Stage = Union[int, Literal["ddp", "fsdp2"]]
# In the order of the matrix's columns.
STAGES: tuple[Stage, ...] = (0, 1, 2, 3, DDP, FSDP2)
# accelerate's default, and the first guess for a script that uses DeepSpeed at a stage that no file names.
USUAL_STAGE = 2


def parsed(value: object) -> Stage:
    """Raises ValueError with the cause."""
    for stage in STAGES:
        if str(value).strip().lower() == str(stage):
            return stage
    raise ValueError(f"{value} is not a ZeRO stage or an engine; choose from {', '.join(map(str, STAGES))}")


def is_zero(stage: Stage | None) -> bool:
    return isinstance(stage, int)


def shards_weights(stage: Stage) -> bool:
    return stage in (3, FSDP2)


def position(stage: Stage | None) -> int:
    return stage if isinstance(stage, int) else STAGES.index(stage or 0)


def word(stage: Stage | None) -> str:
    """As in the name of a session."""
    return stage if isinstance(stage, str) else f"zero{stage}"


def label(stage: Stage | None) -> str:
    return stage.upper() if isinstance(stage, str) else f"ZeRO-{stage}"
