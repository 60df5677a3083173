"""Remembers how an engine was started, so that a new one can be started the same way."""

from __future__ import annotations

import copy
from typing import Any

import deepspeed
import torch

from ..twins import copied_groups, scheduler_for, unused_twin


class Blueprint:
    """Made from DeepSpeedEngine's arguments before it has changed them. It holds no optimizer state."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.model = arguments["model"]
        self._trainable = [(parameter, parameter.requires_grad) for parameter in self.model.parameters()]
        self._mpu = arguments.get("mpu")
        self.is_split = self._mpu is not None
        self.fp32_buffers = {name for name, buffer in self.model.named_buffers() if buffer.dtype == torch.float32}
        self._config = copy.deepcopy(getattr(arguments.get("config_class"), "_param_dict", arguments.get("config")))
        self._parameters = copied_groups(arguments.get("model_parameters"))
        self._optimizer = unused_twin(arguments.get("optimizer"))
        self._scheduler = scheduler_for(arguments.get("lr_scheduler"), self._optimizer)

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
        optimizer = unused_twin(self._optimizer)
        return deepspeed.initialize(
            model=self.model,
            optimizer=optimizer,
            model_parameters=copied_groups(self._parameters),
            lr_scheduler=scheduler_for(self._scheduler, optimizer),
            mpu=self._mpu,
            config=copy.deepcopy(self._config),
        )[0]
