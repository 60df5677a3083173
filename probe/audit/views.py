"""Two small views of a large tensor: a sample of its coordinates, and a fold of all of them."""

from __future__ import annotations

import ctypes
import functools
import zlib

import torch

SAMPLE_SIZE = 512
# A prime, so that no column of a weight always lands in the same sums.
FOLD_WIDTH = 1021
# What is converted or copied at once.
CHUNK = FOLD_WIDTH * 1024


@functools.cache
def sample_positions(size: int) -> torch.Tensor:
    """One from each of equal stretches, the same on every rank and stack. No random generator is touched."""
    count = min(size, SAMPLE_SIZE)
    edges = [size * at // max(count, 1) for at in range(count + 1)]
    picked = [low + zlib.crc32(b"%d" % low) % (high - low) for low, high in zip(edges, edges[1:])]
    return torch.tensor(picked, dtype=torch.int64, device="cpu")


def sample(tensor: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    tensor, positions = tensor.detach(), positions.to(tensor.device)
    picked = tensor.view(-1)[positions] if tensor.is_contiguous() else tensor.take(positions)
    return picked.cpu().double()


def fold(tensor: torch.Tensor, start: int = 0) -> torch.Tensor:
    """The sums of every FOLD_WIDTH-th coordinate, where `tensor` is the piece of a larger one that begins at `start`.

    A fold is linear, so it adds up over micro-steps, ranks and pieces as the gradient does. Unlike a sample, it also
    sees the few rows that make up an embedding's gradient.
    """
    flat = tensor.detach().reshape(-1)
    whole = flat.numel() - flat.numel() % FOLD_WIDTH
    sums = torch.zeros(FOLD_WIDTH, dtype=torch.float32, device=flat.device)
    sums[: flat.numel() - whole] = flat[whole:]
    # A CPU first copies what it sums to the wider type.
    step = CHUNK if flat.device.type == "cpu" else max(whole, 1)
    for at in range(0, whole, step):
        sums += flat[at : min(at + step, whole)].view(-1, FOLD_WIDTH).sum(0, dtype=torch.float32)
    return sums.roll(start % FOLD_WIDTH)


def square_sum(flat: torch.Tensor) -> torch.Tensor:
    """The sum of squares, taken in chunks, as one long sum in fp32 loses digits on a CPU."""
    chunks = flat.detach().split(CHUNK if flat.device.type == "cpu" else max(flat.numel(), 1))
    return torch.stack([torch.dot(chunk.float(), chunk.float()) for chunk in chunks]).sum()


def checksum(tensor: torch.Tensor) -> int:
    """A CRC of all the tensor's bytes."""
    total = 0
    for chunk in tensor.detach().reshape(-1).split(CHUNK):
        chunk = chunk.cpu().contiguous()
        if size := chunk.numel() * chunk.element_size():
            total = zlib.crc32((ctypes.c_char * size).from_address(chunk.data_ptr()), total)
    return total
