"""Registers the device with torch, with its collectives, compile backend, autocast and fused optimizer."""

import os

import torch
import torch._dynamo

from . import hpu

torch._register_device_module("hpu", hpu)
torch.distributed.Backend.register_backend("hccl", torch.distributed.ProcessGroupGloo, devices=["hpu"])
torch._dynamo.register_backend(torch._dynamo.lookup_backend("aot_eager"), "hpu_backend")
torch.random._seed_custom_device = hpu.manual_seed_all  # `torch.manual_seed` calls it


def _in_lower_precision(kernel):
    def cast(*args, **kwargs):
        dtype = torch.get_autocast_dtype("hpu")
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastHPU)):
            return kernel(*(each.to(dtype) if torch.is_tensor(each) else each for each in args), **kwargs)

    return cast


_autocast = torch.library.Library("aten", "IMPL")
for _name in ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm"):
    _autocast.impl(_name, _in_lower_precision(getattr(torch.ops.aten, _name).default), "AutocastHPU")


def _adamw(gradients, weights, means, squares, signed_rate, beta1, beta2, eps, decay, decays=True):
    """The kernel of DeepSpeed's FusedAdam on a Gaudi."""
    for gradient, weight, mean, square in zip(gradients, weights, means, squares, strict=True):
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient * gradient, 1 - beta2)
        weight.mul_(decay).add_(signed_rate * mean / (square.sqrt() + eps))


torch.ops.hpu.optimizer_adamw = _adamw

if os.environ.get("STAND_IN_WRONG_KERNEL"):
    _autocast.impl("gelu", lambda x, approximate="none": x * torch.sigmoid(1.2 * x), "HPU")
