"""NCCL's groups, and the wrappers that are told their devices."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable

import torch
from torch import distributed
from torch.distributed.nn.functional import all_reduce

from ... import device
from ...base.patching import when_imported, wrap, wrap_everywhere
from ...engines.pytorch.groups import backend
from ..callers import for_the_script
from .places import here, translate

# They are NCCL's, or bind a group to one GPU.
NOT_FOR_ANOTHER_BACKEND = ("device_id", "pg_options", "device_ids")


def _other_backend(named: Any) -> Any:
    if "nccl" not in str(named).lower():
        return named
    return f"cpu:gloo,{device.kind()}:{backend()}" if "gloo" in named and not device.is_cpu() else backend()


def _changing(**conversions: Callable[[Any], Any]) -> Callable[..., Any]:
    """A wrapper that converts the arguments of these names, however they are passed."""

    def calling(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(function).bind(*args, **kwargs)
        for name in conversions.keys() & bound.arguments.keys():
            bound.arguments[name] = conversions[name](bound.arguments[name])
        return function(*bound.args, **bound.kwargs)

    return calling


def translate_groups() -> None:
    dropped = dict.fromkeys(NOT_FOR_ANOTHER_BACKEND, lambda _: None)
    for name in ("init_process_group", "new_group", "barrier"):
        wrap_everywhere(distributed.distributed_c10d, name, _changing(backend=_other_backend, **dropped))
    for_the_script(distributed, "is_nccl_available", lambda: True)
    for_the_script(distributed, "get_backend", functools.partial(_claimed_backend, distributed.get_backend))
    when_imported("torch.distributed.device_mesh", _translate_meshes)
    wrap(torch.nn.parallel.DistributedDataParallel, "__init__", _changing(output_device=lambda _: None, **dropped))
    wrap(torch.nn.DataParallel, "__init__", _changing(output_device=lambda _: None, **dropped))
    when_imported(
        "torch.distributed.fsdp", lambda fsdp: translate(fsdp.FullyShardedDataParallel, "__init__", "device_id")
    )
    when_imported(
        "deepspeed.comm.comm",
        lambda comm: wrap_everywhere(comm, "init_distributed", _changing(dist_backend=_other_backend)),
    )
    if device.is_cpu():
        torch.nn.SyncBatchNorm.forward = sync_batch_norm
        when_imported("torch.distributed.fsdp", _divide_apart)


def _divide_apart(fsdp: Any) -> None:
    """Only NCCL multiplies by a factor as it adds."""

    def setting(set_factor: Any, module: Any, /, *args: Any, **kwargs: Any) -> None:
        set_factor(module, *args, **kwargs)
        module.set_force_sum_reduction_for_comms(True)

    wrap(getattr(fsdp, "FSDPModule", None), "set_gradient_divide_factor", setting)


def _claimed_backend(ask: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    named = ask(*args, **kwargs)
    return "nccl" if named == backend() else named


def _translate_meshes(module: Any) -> None:
    wrap_everywhere(module, "init_device_mesh", _changing(device_type=here))
    translate(module.DeviceMesh, "__init__", "device_type", 1)


def sync_batch_norm(norm: Any, values: torch.Tensor) -> torch.Tensor:
    """torch's refuses a CPU. The statistics are those of all ranks' samples, and the gradient flows through them."""
    if not (norm.training and distributed.is_initialized()):
        return torch.nn.modules.batchnorm._BatchNorm.forward(norm, values)
    channels = values.float().transpose(0, 1).flatten(1)
    sums = torch.stack([torch.ones_like(channels).sum(1), channels.sum(1), channels.square().sum(1)])
    count, total, squares = all_reduce(sums, group=norm.process_group or distributed.group.WORLD)
    mean = total / count
    variance = (squares / count - mean.square()).clamp(min=0)
    if norm.track_running_stats:
        norm.num_batches_tracked += 1
        share = 1 / float(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
        norm.running_mean.lerp_(mean.detach().to(norm.running_mean), share)
        norm.running_var.lerp_((variance * count / (count - 1)).detach().to(norm.running_var), share)
    shape = (1, -1, *[1] * (values.dim() - 2))
    normed = (values.float() - mean.view(shape)) * torch.rsqrt(variance.view(shape) + norm.eps)
    return (normed * norm.weight.view(shape) + norm.bias.view(shape) if norm.affine else normed).to(values.dtype)
