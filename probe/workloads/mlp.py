"""The shape of the model in DeepSpeed's own compile job, so that the figures can be compared."""

import torch
from torch import nn


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.noise = nn.Dropout(0.5)
        self.narrow = nn.Linear(1024, 256, bias=False)
        self.mix = nn.Linear(256, 256, bias=False)

    def forward(self, features: torch.Tensor, offset: torch.Tensor) -> torch.Tensor:
        return offset + self.mix(self.narrow(self.noise(features))) * 0.5


def model() -> nn.Module:
    return Mlp()


def batch() -> "tuple[torch.Tensor, torch.Tensor]":
    return torch.randn(1, 1024), torch.rand(256, 256)
