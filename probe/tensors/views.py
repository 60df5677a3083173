"""Three small views of a large tensor: a sample of its coordinates, a fold of all of them, and a checksum."""

from __future__ import annotations

import ctypes
import functools
import zlib
from typing import Any

import torch

from zeromatrix.protocol.trace import FOLD_WIDTH

SAMPLE_SIZE = 512
# What is converted or copied at once on a CPU, where one long sum in fp32 would also lose digits.
CHUNK = FOLD_WIDTH * 1024
# A device's kernels may count their elements in 32 bits.
DEVICE_CHUNK = FOLD_WIDTH << 20


@functools.cache
def sample_positions(size: int) -> torch.Tensor:
    """One from each of equal stretches, the same on every rank and stack. No random generator is touched."""
    count = min(size, SAMPLE_SIZE)
    edges = [size * at // max(count, 1) for at in range(count + 1)]
    picked = [low + zlib.crc32(b"%d" % low) % (high - low) for low, high in zip(edges, edges[1:])]
    return torch.tensor(picked, dtype=torch.int64, device="cpu")


def stored(tensor: Any) -> Any:
    """What holds the values of a tensor that wraps others, as a shard of FSDP2 and torchao's tensors do.

    Of a quantized one, those are the codes without their scales, and may have another shape.
    """
    while hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        tensor = max(filter(torch.is_tensor, inner), key=torch.Tensor.numel)
    return tensor


def is_packed(tensor: torch.Tensor) -> bool:
    """Whether it only claims its dtype, so that its values can't be read or written as they are."""
    return stored(tensor).dtype != tensor.dtype


def is_quantized(weight: torch.Tensor) -> bool:
    return stored(weight).element_size() == 1 or is_packed(weight)


def _chunks(flat: torch.Tensor) -> tuple[torch.Tensor, ...]:
    most = CHUNK if flat.device.type == "cpu" else DEVICE_CHUNK
    return flat.split(most) if flat.numel() > most else (flat,)


def add_fold(sums: torch.Tensor, flat: torch.Tensor, start: int = 0) -> None:
    """Adds coordinate `i` of `flat` to the sum of number `(start + i) % FOLD_WIDTH`.

    A fold is linear, so it adds up over micro-steps, ranks and pieces as the gradient does. Unlike a sample, it also
    sees the few rows that make up an embedding's gradient.
    """
    if first := start % FOLD_WIDTH:
        head, flat = flat[: FOLD_WIDTH - first], flat[FOLD_WIDTH - first :]
        sums[first : first + head.numel()].add_(head)
    if rest := flat.numel() % FOLD_WIDTH:
        sums[:rest].add_(flat[-rest:])
        flat = flat[:-rest]
    for chunk in _chunks(flat) if flat.numel() else ():
        sums.add_(chunk.view(-1, FOLD_WIDTH).sum(0, dtype=torch.float32))


def add_square_sum(total: torch.Tensor, flat: torch.Tensor) -> None:
    for chunk in _chunks(flat):
        if chunk.device.type == "cpu":
            chunk = chunk.float()
            total.add_(torch.dot(chunk, chunk))
        else:  # it widens as it reads, and needs no copy
            total.add_(torch.linalg.vector_norm(chunk, dtype=torch.promote_types(chunk.dtype, torch.float32)).square())


def checksum(tensor: torch.Tensor) -> int:
    """A CRC of all the tensor's bytes."""
    total, flat = 0, stored(tensor).detach().reshape(-1)
    for chunk in flat.split(CHUNK) if flat.numel() > CHUNK else (flat,):
        chunk = chunk.cpu().contiguous()
        if size := chunk.numel() * chunk.element_size():
            total = zlib.crc32((ctypes.c_char * size).from_address(chunk.data_ptr()), total)
    return total


def to_host(*tables: dict[Any, torch.Tensor]) -> None:
    """Replaces the tables' float tensors by copies on the host, with one wait for the device."""
    away = [(table, key) for table in tables for key, tensor in table.items() if tensor.device.type != "cpu"]
    if away:
        tensors = [table[key] for table, key in away]
        joined = torch.cat([tensor.reshape(-1) for tensor in tensors]).cpu()
        for (table, key), tensor, copy in zip(away, tensors, joined.split([tensor.numel() for tensor in tensors])):
            table[key] = copy.view(tensor.shape)
