"""Remembers how an engine was started, so that a new one can be started the same way."""

from __future__ import annotations

import copy
from collections import defaultdict
from typing import Any

import deepspeed


class Blueprint:
    """Made from DeepSpeedEngine's arguments before it has changed them. It holds no optimizer state."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.model = arguments["model"]
        self._trainable = [(parameter, parameter.requires_grad) for parameter in self.model.parameters()]
        self._mpu = arguments.get("mpu")
        self._config = copy.deepcopy(getattr(arguments.get("config_class"), "_param_dict", arguments.get("config")))
        self._parameters = _groups(arguments.get("model_parameters"))
        self._optimizer = _unused_twin(arguments.get("optimizer"))
        self._scheduler = _scheduler_for(arguments.get("lr_scheduler"), self._optimizer)

    def given_to_optimizer(self) -> list[Any]:
        """The weights that the optimizer was asked to train; none where a function picks them."""
        if self._optimizer is not None:
            given = getattr(self._optimizer, "param_groups", [])
        else:
            given = self._parameters or list(self.model.parameters())
        listed = [each["params"] if isinstance(each, dict) else each for each in given]
        return [weight for each in listed for weight in (each if isinstance(each, list) else [each])]

    def start(self) -> Any:
        """Starts a new engine on the same module."""
        if isinstance(self._config, dict):  # the probe's own checkpoint is not a universal one
            self._config.get("checkpoint", {}).pop("load_universal", None)
        for part in self.model.modules():  # an expert layer takes its group from one engine only
            if type(part).__module__.startswith("deepspeed.moe") and hasattr(part, "ep_group"):
                part.ep_group = None
        for parameter, trainable in self._trainable:  # the script may have frozen or unfrozen it since
            parameter.requires_grad_(trainable)
        optimizer = _unused_twin(self._optimizer)
        return deepspeed.initialize(
            model=self.model,
            optimizer=optimizer,
            model_parameters=_groups(self._parameters),
            lr_scheduler=_scheduler_for(self._scheduler, optimizer),
            mpu=self._mpu,
            config=copy.deepcopy(self._config),
        )[0]


def _groups(parameters: list[Any] | None) -> list[Any] | None:
    for group in parameters or []:
        if isinstance(group, dict) and not hasattr(group["params"], "shape"):
            group["params"] = list(group["params"])  # a generator can be read only once
    return parameters and [
        {**group, "params": copy.copy(group["params"]) if isinstance(group["params"], list) else group["params"]}
        if isinstance(group, dict)
        else group
        for group in parameters
    ]


def _unused_twin(optimizer: Any) -> Any:
    """A copy of the optimizer without its state. `copy` would lose its other attributes."""
    if not hasattr(optimizer, "param_groups"):  # none, or a function that makes one
        return optimizer
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), state=defaultdict(dict), param_groups=_groups(optimizer.param_groups))
    vars(twin).pop("step", None)  # a scheduler's wrapper, which is bound to the original
    return twin


def _scheduler_for(scheduler: Any, optimizer: Any) -> Any:
    """A copy of the scheduler that drives `optimizer`. `deepcopy` might copy the whole trainer with it."""
    if not hasattr(scheduler, "optimizer"):
        return scheduler
    twin = copy.copy(scheduler)
    twin.optimizer = optimizer
    if hasattr(twin, "_schedulers"):
        twin._schedulers = [_scheduler_for(inner, optimizer) for inner in twin._schedulers]
    return twin
