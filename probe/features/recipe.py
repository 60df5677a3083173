"""All that one small training needs to know, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Recipe:
    stage: int
    ranks: int
    config: dict[str, Any]
    # The most that a tensor's update may differ from plain torch's, as a share of that update.
    limit: float
    steps: int = 3
    dtype: str = "float32"
    autocast: str = ""
    accumulation: int = 1
    clipping: float = 0.0
    # The update rule by torch's name, with its arguments, and the class that is passed in unless the config names one.
    rule: str = "SGD"
    options: dict[str, Any] = field(default_factory=dict)
    optimizer: str = "SGD"
    named: bool = False
    groups: bool = False
    scheduler: str = "none"
    model: str = "plain"
    checkpointing: str = "none"
    bypass: bool = False
    driver: str = "engine"
    zero_init: bool = False
    backend: str = ""
    resume: bool = False
    export: str = "none"
