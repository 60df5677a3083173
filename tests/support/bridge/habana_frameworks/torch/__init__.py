import os

import torch
from torch.overrides import TorchFunctionMode

from . import hpu

assert os.environ["PT_HPU_LAZY_MODE"] == "0", "lazy mode has no torch.compile"
DEVICE = torch.device("hpu", 0)


def _is_hpu(value):
    return isinstance(value, (str, torch.device)) and str(value).startswith("hpu")


class OnTheCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function == torch.Tensor.device.__get__:
            return DEVICE if function(*args).type == "cpu" else function(*args)
        if function is torch.Tensor.backward:  # whatever wraps autograd's own function must see the device too
            with self:
                return torch.autograd.backward(*args, kwargs.pop("gradient", None), **kwargs)
        if function is not torch.device:
            args = ["cpu" if _is_hpu(each) else each for each in args]
            kwargs = {name: "cpu" if _is_hpu(each) else each for name, each in kwargs.items()}
        return function(*args, **kwargs)


def _backward(*args, run=torch.autograd._engine_run_backward, **kwargs):
    """A mode is off inside a call that it has handled, and DeepSpeed's hooks run inside this one."""
    with OnTheCpu():
        return run(*args, **kwargs)


OnTheCpu().__enter__()
torch.autograd._engine_run_backward = _backward
torch.Tensor.record_stream = lambda tensor, stream: None
torch._register_device_module("hpu", hpu)
torch.distributed.Backend.register_backend("hccl", torch.distributed.ProcessGroupGloo, devices=["cpu", "hpu"])
