"""Trains in fp32, however the script asks for 16 bits. `Changes.of_config` does so for a DeepSpeed config."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch.nn.modules import module as modules

from ..base.patching import Patches, when_imported, wrap

HALVES = (torch.bfloat16, torch.float16)
TRAINER_OPTIONS = ("bf16", "fp16", "bf16_full_eval", "fp16_full_eval")


def apply(patches: Patches) -> None:
    _widen_tensors()
    _turn_mixed_precision_off()
    _tell_frameworks()


def _widened(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value in HALVES:
        return torch.float32
    if isinstance(value, torch.Tensor) and value.dtype in HALVES:
        return value.float()
    return value


def _widen_tensors() -> None:
    """What makes tensors stays as it is, as files of 16-bit weights are read with it."""

    def casting(cast: Any, subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        return cast(subject, *map(_widened, args), **{name: _widened(value) for name, value in kwargs.items()})

    def registering(module: torch.nn.Module, name: str, tensor: torch.Tensor | None) -> None:
        if tensor is not None and tensor.dtype in HALVES:
            tensor.data = tensor.data.float()

    for name in ("to", "type"):
        wrap(torch.Tensor, name, casting)
    for name in ("bfloat16", "half"):
        wrap(torch.Tensor, name, lambda _, tensor, **options: tensor.float(**options))
    wrap(torch, "set_default_dtype", lambda set_default, dtype: set_default(_widened(dtype)))
    modules.register_module_parameter_registration_hook(registering)
    modules.register_module_buffer_registration_hook(registering)
    modules.register_module_forward_pre_hook(lambda _, inputs: tuple(map(_widened, inputs)))


def _turn_mixed_precision_off() -> None:
    def autocasting(enter: Any, autocast: Any) -> Any:
        autocast._enabled = False
        return enter(autocast)

    def making_policy(make: Any, policy: Any, /, *args: Any, **kwargs: Any) -> None:
        make(policy, *map(_widened, args), **{name: _widened(value) for name, value in kwargs.items()})

    wrap(torch.autocast, "__enter__", autocasting)
    when_imported(
        "torch.distributed.fsdp._fully_shard._fsdp_api",
        lambda module: wrap(module.MixedPrecisionPolicy, "__init__", making_policy),
    )
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"


def _tell_frameworks() -> None:
    """They write their precision into the DeepSpeed config, or refuse one that differs from theirs."""

    def training_arguments(check: Any, arguments: Any, /, *args: Any, **kwargs: Any) -> None:
        vars(arguments).update(dict.fromkeys(TRAINER_OPTIONS, False))
        check(arguments, *args, **kwargs)

    def given(**options: str) -> Any:
        return lambda start, /, *args, **kwargs: start(*args, **{**kwargs, **options})

    os.environ["ACCELERATE_MIXED_PRECISION"] = "no"
    when_imported(
        "transformers.training_args", lambda module: wrap(module.TrainingArguments, "__post_init__", training_arguments)
    )
    when_imported(
        "accelerate.accelerator", lambda module: wrap(module.Accelerator, "__init__", given(mixed_precision="no"))
    )
    for package in ("lightning.pytorch", "pytorch_lightning"):
        when_imported(package, lambda module: wrap(module.Trainer, "__init__", given(precision="32-true")))
