"""Autocast, the loss scaler and fused optimizers."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.utils._foreach_utils import _get_fused_kernels_supported_devices

from ... import device
from ...base.patching import wrap
from ..callers import for_the_script
from .places import here, is_cuda, translate


def translate_precision() -> None:
    wrap(torch.autocast, "__init__", _autocasting)
    translate(torch.amp.GradScaler, "__init__", "device", 1, lambda place: str(here(place)))
    for name in ("custom_fwd", "custom_bwd"):
        translate(torch.amp, name, "device_type")
    if hasattr(torch, "get_autocast_dtype"):  # before torch 2.4, each device has functions of its own
        is_enabled, dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
        for_the_script(torch, "is_autocast_enabled", functools.partial(_of_the_device, is_enabled))
        for name in ("get_autocast_dtype", "get_autocast_gpu_dtype"):
            for_the_script(torch, name, functools.partial(_of_the_device, dtype))
    wrap(torch.optim.Optimizer, "__init__", _making_optimizer)


def _autocasting(start: Any, autocast: Any, /, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
    if is_cuda(device_type):
        device_type, dtype = device.kind(), dtype or torch.float16  # as on CUDA, where a CPU would take bf16
    start(autocast, device_type, dtype, *args, **kwargs)


def _of_the_device(ask: Any, device_type: str = "cuda") -> Any:
    return ask(here(device_type))


def _making_optimizer(start: Any, optimizer: Any, /, params: Any, defaults: dict[str, Any]) -> None:
    if defaults.get("capturable"):  # for CUDA graphs
        defaults["capturable"] = False
    if defaults.get("fused") and device.kind() not in _get_fused_kernels_supported_devices():
        defaults["fused"] = None
    start(optimizer, params, defaults)
