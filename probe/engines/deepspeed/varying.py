"""Gives a script's engine the job's stage and split, wherever the script has its config from."""

from __future__ import annotations

import copy
import functools
import inspect
from typing import Any, Callable

import deepspeed

from zeromatrix.protocol.changes import RESHARDED, RESUMED, stage_of, with_stage
from zeromatrix.protocol.jobs import ScriptJob
from zeromatrix.protocol.state import STAGE_NOTE

from ...base.patching import Patches
from ...base.split import Split
from .universal import load_as_universal


def vary(job: ScriptJob, split: Split, patches: Patches, note: Callable[[str, str], None]) -> None:
    stage, remark = job.stage, functools.partial(note, STAGE_NOTE)
    assert isinstance(stage, int)
    # The arguments of the `initialize` that is running.
    starting: dict[str, Any] = {}

    def initializing(initialize: Any, /, *args: Any, **kwargs: Any) -> Any:
        starting.update(inspect.signature(initialize).bind_partial(*args, **kwargs).arguments)
        try:
            return initialize(*args, **kwargs)
        finally:
            starting.clear()

    def reading(read: Any, config: Any, written: dict[str, Any]) -> None:
        varied = split.of_engines_config(written)
        if job.sets_stage and starting.get("model") is not None:
            varied = _at_its_stage(varied, starting, stage, remark)
        if varied != written:
            config._param_dict = varied
        read(config, copy.copy(varied))

    def sharding(start: Any, context: Any, /, *args: Any, **kwargs: Any) -> None:
        if not inspect.signature(start).bind_partial(context, *args, **kwargs).arguments.get("enabled", True):
            start(context, *args, **kwargs)
            return
        context.enabled = False
        remark(f"the script's zero.Init was turned off, as ZeRO-{job.stage} doesn't shard the weights")

    patches.wrap(deepspeed, "initialize", initializing)
    patches.wrap(deepspeed.runtime.config.DeepSpeedConfig, "_initialize_params", reading)
    if job.sets_stage and stage < 3:
        patches.wrap(deepspeed.zero.Init, "__init__", sharding)
    if job.changes.ranks == 1:
        _unsplit(patches)
    if RESUMED in job.changes and stage > 0:
        patches.wrap(
            deepspeed.DeepSpeedEngine,
            "load_checkpoint",
            functools.partial(load_as_universal, RESHARDED in job.changes, note),
        )


def _unsplit(patches: Patches) -> None:
    """For the splits that a script asks for in its code. `Changes.of_config` has those of the config."""

    def one_stage(start: Any, /, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(start).bind(*args, **kwargs)
        call.arguments.update(num_stages=1, topology=None)
        start(*call.args, **call.kwargs)

    patches.wrap(deepspeed.PipelineModule, "__init__", one_stage)
    patches.wrap(deepspeed, "tp_model_init", lambda _, model, *args, **kwargs: model)


def _at_its_stage(
    config: dict[str, Any], arguments: dict[str, Any], stage: int, remark: Callable[[str], None]
) -> dict[str, Any]:
    if arguments.get("optimizer") is None and "optimizer" not in config:
        # A frozen model, such as a reference, keeps its stage unless it was built in shards.
        is_sharded = any(hasattr(weight, "ds_id") for weight in arguments["model"].parameters())
        return with_stage(config, 3) if is_sharded else config
    if stage_of(config) == stage:
        return config
    remark(f"the script's ZeRO stage of {stage_of(config)} was set to {stage}")
    return with_stage(config, stage)
