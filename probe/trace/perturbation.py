"""Makes a run round otherwise, as another kernel would. How far that moves the training is its noise."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..audit.watcher import Watcher
from ..engines.protocol import Engine

# A prime count of normal draws, which is laid over an output again and again.
PATTERN_LENGTH = 4093
# In fp32 another kernel's long sums differ by many units of the last place.
FP32_SIZE, TF32_SIZE = 2.0**-17, 2.0**-11


class Perturbation(Watcher):
    """The same output is always moved alike, as checkpointed layers must give what they gave before."""

    def engine_started(self, engine: Engine) -> None:
        for number, module in enumerate(engine.module.modules()):
            if next(module.parameters(recurse=False), None) is not None:
                module.register_forward_hook(functools.partial(_perturbed, number))


def _perturbed(number: int, module: torch.nn.Module, inputs: Any, output: Any) -> Any:
    if type(output) is tuple and output:
        return (_perturbed(number, module, inputs, output[0]), *output[1:])
    if not (isinstance(output, torch.Tensor) and output.is_floating_point() and output.dim() and output.numel()):
        return output
    if output.layout != torch.strided or output.is_nested:
        return output
    pattern = (_pattern(output.device).roll(97 * number) * _size(module, output)).to(output.dtype)
    factors = pattern.repeat(-(-output.numel() // PATTERN_LENGTH))[: output.numel()].view(output.shape)
    return output + factors.mul_(output.detach()).nan_to_num_(0, 0, 0)


@functools.cache
def _pattern(place: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(PATTERN_LENGTH, generator=generator, dtype=torch.float32, device="cpu").to(place)


def _size(module: torch.nn.Module, output: torch.Tensor) -> float:
    if output.element_size() < 4:
        return torch.finfo(output.dtype).eps / 3
    return TF32_SIZE if output.device.type == "cuda" and _uses_tf32(module) else FP32_SIZE


def _uses_tf32(module: torch.nn.Module) -> bool:
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    is_convolution = isinstance(module, torch.nn.modules.conv._ConvNd)
    is_recurrent = isinstance(module, torch.nn.RNNBase)
    if not hasattr(torch.backends, "fp32_precision"):
        return (cudnn if is_convolution or is_recurrent else matmul).allow_tf32
    # From torch 2.9 on, reading `allow_tf32` raises once this has been set.
    return (cudnn.conv if is_convolution else cudnn.rnn if is_recurrent else matmul).fp32_precision == "tf32"
