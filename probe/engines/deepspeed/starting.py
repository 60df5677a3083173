"""Starts an engine for a module workload, and notices each one that a script starts."""

from __future__ import annotations

import copy
import inspect
from typing import Any, Callable

import deepspeed
import torch

from zeromatrix.protocol.jobs import NO_BACKEND, ModuleJob

from ...base.patching import Patches
from ..protocol import Listener, Overrides
from ..weights import trainable
from .blueprint import Blueprint
from .engine import ZeroEngine
from .weights import ZeroWeights

GRADIENT_EDITORS = ("safe_set_full_grad", "safe_set_local_grad")


def observe(listener: Listener, patches: Patches) -> None:
    def starting(start: Callable[..., None], native: Any, /, *args: Any, **kwargs: Any) -> None:
        named = inspect.signature(start).bind_partial(native, *args, **kwargs).arguments
        if kwargs.get("model_parameters") is not None:  # it may be a generator
            named["model_parameters"] = kwargs["model_parameters"] = list(kwargs["model_parameters"])
        blueprint = listener.guarded(Blueprint)({**kwargs, **named})
        started = listener.engine_starts(ZeroWeights(blueprint.model, blueprint.is_split))
        start(native, *args, **kwargs)
        started(listener.guarded(ZeroEngine)(native, blueprint))

    patches.wrap(deepspeed.DeepSpeedEngine, "__init__", starting)
    for name in GRADIENT_EDITORS:
        listener.watch_editor(deepspeed.utils, name)


def _sized_for(model: torch.nn.Module, config: dict[str, Any], keys: list[str]) -> dict[str, Any]:
    """Fills in those keys from the model's hidden size, as Trainer does. Without one they keep DeepSpeed's defaults."""
    own = getattr(model, "config", None)
    stated = [
        getattr(part, "hidden_size", None) or max(getattr(part, "hidden_sizes", None) or [0])
        for part in (own, getattr(own, "text_config", None))
    ]
    hidden = next(filter(None, stated), None)
    if hidden is None:
        return config
    sizes = {
        "reduce_bucket_size": hidden * hidden,
        "stage3_prefetch_bucket_size": int(0.9 * hidden * hidden),
        "stage3_param_persistence_threshold": 10 * hidden,
    }
    return {**config, "zero_optimization": {**config["zero_optimization"], **{key: sizes[key] for key in keys}}}


def _overridden(job: ModuleJob, overrides: Overrides) -> dict[str, Any]:
    config = {key: value for key, value in job.ds_config.items() if key not in ("optimizer", "scheduler")}
    config.update(
        gradient_accumulation_steps=overrides.accumulation,
        gradient_clipping=0.0,
        zero_allow_untested_optimizer=True,
        zero_force_ds_cpu_optimizer=False,
    )
    if job.dtype == "fp16":
        config["fp16"] = {**config["fp16"], "loss_scale": overrides.fp16_loss_scale}
    return config


def start(job: ModuleJob, model: torch.nn.Module, overrides: Overrides | None) -> ZeroEngine:
    config = _sized_for(model, _overridden(job, overrides) if overrides else job.ds_config, job.auto_sizes)
    parameters = list(trainable(model).values())
    arguments = {
        "model": model,
        "model_parameters": parameters,
        "optimizer": overrides and overrides.optimizer(parameters),
        "config": copy.deepcopy(config),
    }
    blueprint = Blueprint(arguments)
    engine = ZeroEngine(deepspeed.initialize(**arguments)[0], blueprint)
    if job.backend != NO_BACKEND:
        engine.compile(job.backend)
    return engine
