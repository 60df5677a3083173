"""The Triton kernels of the gated activations that axolotl turns on for a LoRA. Its own backward pass stays."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import functional

Activation = Callable[[Tensor], Tensor]
ACTIVATIONS: dict[str, Activation] = {"swiglu": functional.silu, "geglu": functional.gelu}


def _forward(activate: Activation, gate: Tensor, up: Tensor) -> Tensor:
    return activate(gate.float()).to(up.dtype) * up


def _backward(activate: Activation, gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, ...]:
    """Gives the output again, and the gradients of the gate and of its factor."""
    with torch.enable_grad():
        inputs = gate.detach().requires_grad_(), up.detach().requires_grad_()
        output = _forward(activate, *inputs)
        return output.detach(), *torch.autograd.grad(output, inputs, gradient.to(output.dtype))


def replace(module: Any) -> None:
    name = module.__name__.rpartition(".")[2]
    setattr(module, f"{name}_forward", functools.partial(_forward, ACTIVATIONS[name]))
    setattr(module, f"{name}_backward", functools.partial(_backward, ACTIVATIONS[name]))
