"""Reads and writes a module's weights and buffers by name, before or after an engine has taken the module."""

from __future__ import annotations

import contextlib

import torch

from ..tensors.views import stored

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class NamedWeights:
    """For a module that holds its tensors whole. An engine that shards them has a subclass."""

    def __init__(self, module: torch.nn.Module, is_split: bool = False) -> None:
        self.module = module
        # The ranks hold different parts of the model, as under tensor or pipeline parallelism.
        self.is_split = is_split

    def tensor(self, name: str) -> torch.Tensor:
        path, _, last = name.rpartition(".")
        owner = self.module
        for step in filter(None, path.split(".")):
            owner = owner._modules[step]
        return owner._parameters[last] if last in owner._parameters else owner._buffers[last]

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.tensor(name).shape)

    def is_sharded(self, name: str) -> bool:
        return False

    def differs_by_rank(self, name: str) -> bool:
        """If not, an engine gives every rank the `local` tensor of rank 0 as it starts."""
        return False

    def local(self, name: str) -> torch.Tensor:
        """What this rank stores of it."""
        return stored(self.tensor(name)).data

    def gathered(self, tensor: torch.Tensor, writes: bool = False) -> contextlib.AbstractContextManager[torch.Tensor]:
        """Gives all of this rank's part of the tensor. Every rank must enter."""
        return contextlib.nullcontext(tensor)

    def release(self) -> None:
        """Frees what a forward pass of the probe's own has left gathered."""

    def read(self, name: str) -> torch.Tensor:
        """A copy of this rank's part, on the host."""
        with self.gathered(self.tensor(name)) as tensor:
            return stored(tensor).data.to("cpu", copy=True)

    def write(self, name: str, value: torch.Tensor) -> None:
        """Once an engine has made its masters, use its `write_weight`."""
        with self.gathered(self.tensor(name), writes=True) as tensor:
            stored(tensor).data.copy_(value)


def trainable(module: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


def saved_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The buffers that a checkpoint holds."""
    return {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, part in module.named_modules()
        for name, buffer in part.named_buffers(recurse=False)
        if name not in part._non_persistent_buffers_set
    }
