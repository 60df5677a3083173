"""Remembers how an engine was started, so that a new one can be started the same way."""

from __future__ import annotations

import copy
from typing import Any

import deepspeed
import torch

from ...tensors import ranks
from ..twins import copied_groups, scheduler_for, unused_twin
from . import ulysses


class Blueprint:
    """Made from DeepSpeedEngine's arguments before it has changed them. It holds no optimizer state."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.model = arguments["model"]
        self._trainable = [(parameter, parameter.requires_grad) for parameter in self.model.parameters()]
        # A pipeline brings its own.
        self._mpu = None if isinstance(self.model, deepspeed.PipelineModule) else arguments.get("mpu")
        self.fp32_buffers = {name for name, buffer in self.model.named_buffers() if buffer.dtype == torch.float32}
        self._config = copy.deepcopy(getattr(arguments.get("config_class"), "_param_dict", arguments.get("config")))
        autotp = (self._config.get("tensor_parallel") or {}).get("autotp_size") if isinstance(self._config, dict) else 0
        self.is_split = ranks.count(ranks.world()) > 1 and bool(arguments.get("mpu") is not None or (autotp or 0) > 1)
        self.completes_mpu = ulysses.is_harmlessly_incomplete(self._mpu)
        self._mesh_device = arguments.get("mesh_device")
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
            **({"mesh_param": tuple(self._mesh_device.shape)} if self._mesh_device else {}),
        )[0]
