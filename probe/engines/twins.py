"""Copies of an optimizer and its scheduler as they were before their first step, for a new engine."""

from __future__ import annotations

import copy
from collections import defaultdict
from typing import Any


def copied_groups(parameters: list[Any] | None) -> list[Any] | None:
    for group in parameters or []:
        if isinstance(group, dict) and not hasattr(group["params"], "shape"):
            group["params"] = list(group["params"])  # a generator can be read only once
    return parameters and [
        {**group, "params": copy.copy(group["params"]) if isinstance(group["params"], list) else group["params"]}
        if isinstance(group, dict)
        else group
        for group in parameters
    ]


def unused_twin(optimizer: Any) -> Any:
    """A copy of the optimizer with all its attributes but its state."""
    if not hasattr(optimizer, "param_groups"):  # none, or a function that makes one
        return optimizer
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), state=defaultdict(dict), param_groups=copied_groups(optimizer.param_groups))
    vars(twin).pop("step", None)  # a scheduler's wrapper, which is bound to the original
    return twin


def scheduler_for(scheduler: Any, optimizer: Any) -> Any:
    """A copy of the scheduler that drives `optimizer`. It is shallow, as a scheduler may refer to the whole trainer."""
    if not hasattr(scheduler, "optimizer"):
        return scheduler
    twin = copy.copy(scheduler)
    twin.optimizer = optimizer
    if hasattr(twin, "_schedulers"):
        twin._schedulers = [scheduler_for(inner, optimizer) for inner in twin._schedulers]
    return twin
