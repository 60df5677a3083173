"""The substitutes of the adaptations against torch's own operations. It prints the names of the cases that agree."""

import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.nn import functional

sys.path.insert(0, str(Path(__file__).parents[2]))

from probe.adaptations import matmul
from probe.adaptations.kernels import axolotl, flash, xformers

torch.manual_seed(0)
q, k, v = torch.randn(2, 6, 4, 8), torch.randn(2, 6, 2, 8), torch.randn(2, 6, 2, 8)
causal = torch.ones(6, 6, dtype=torch.bool).tril()


def sdpa(q, k, v, mask=None):
    k, v = (part.repeat_interleave(2, 2) for part in (k, v))
    return functional.scaled_dot_product_attention(*(part.transpose(1, 2) for part in (q, k, v)), mask).transpose(1, 2)


def unpadded():
    mask = torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    flat, indices, starts, most, _ = zip(*(flash.unpad_input(part, mask) for part in (q, k, v)))
    output = flash.flash_attn_varlen_func(*flat, starts[0], starts[0], most[0], most[0], causal=True)
    return flash.pad_input(output, indices[0], 2, 6), sdpa(q, k, v, causal) * mask[..., None, None]


def blocks():
    bias = xformers.BlockDiagonalMask.from_seqlens([2, 4]).make_causal()
    output = xformers.memory_efficient_attention(q, k.repeat_interleave(2, 2), v.repeat_interleave(2, 2), bias)
    return output, sdpa(q, k, v, torch.block_diag(causal[:2, :2], causal[:4, :4]))


def through_fp32():
    layers = torch.nn.Sequential(torch.nn.Conv1d(4, 4, 3), torch.nn.Linear(62, 16)).bfloat16()
    x = torch.randn(3, 4, 64).bfloat16().requires_grad_()

    def gradient():
        y = layers(x)[None]
        return torch.autograd.grad(functional.scaled_dot_product_attention(y, y, y).square().sum(), x)[0].float()

    native, said = gradient(), {}
    matmul.lacking_instructions = lambda: [torch.bfloat16]
    matmul.apply(None, SimpleNamespace(state=SimpleNamespace(adaptations={}), publish=said.update))
    widened = gradient()
    assert "matmul" in said["adaptations"]
    return widened, native


def gated():
    gate, up, gradient = (torch.randn(2, 3, 8) for _ in range(3))
    module = SimpleNamespace(__name__="axolotl.kernels.swiglu")
    axolotl.replace(module)
    sigmoid = gate.sigmoid()
    by_hand = gate * sigmoid * up, gradient * up * sigmoid * (1 + gate * (1 - sigmoid)), gradient * gate * sigmoid
    return torch.cat(module.swiglu_backward(gradient, gate, up)), torch.cat(by_hand)


CASES = {
    "gated": gated,
    "causal": lambda: (flash.flash_attn_func(q, k, v, causal=True), sdpa(q, k, v, causal)),
    "window": lambda: (flash.flash_attn_func(q, k, v, causal=True, window_size=(2, 0)), sdpa(q, k, v, causal.triu(-2))),
    "last queries": lambda: (flash.flash_attn_func(q[:, 4:], k, v, causal=True), sdpa(q, k, v, causal)[:, 4:]),
    "unpadded": unpadded,
    "blocks": blocks,
    "through fp32": through_fp32,
}
for name, case in CASES.items():
    ours, torchs = case()
    assert (ours - torchs).norm() <= (0.03 if name == "through fp32" else 1e-5) * torchs.norm(), name
    print(name)
