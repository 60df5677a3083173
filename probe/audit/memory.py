"""Counts the bytes in tensors. A process's size says nothing about the model."""

from __future__ import annotations

import ctypes

import torch

from .. import device
from ..base.objects import live_objects
from .watcher import Watcher

MIB = 1 << 20


class _Heap(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = [(name, ctypes.c_size_t) for name in ("a", "b", "c", "d", "mapped", "e", "f", "in_use", "g", "h")]


_heap = getattr(ctypes.CDLL(None), "mallinfo2", None)
if _heap is not None:
    _heap.restype = _Heap


def _allocated() -> int:
    found = _heap() if _heap is not None else _Heap()
    return found.mapped + found.in_use


def _in_live_tensors() -> int:
    plain = {torch.Tensor, torch.nn.Parameter, *torch.nn.Parameter.__subclasses__()} - {torch.nn.UninitializedParameter}
    sizes = {}
    for found in live_objects(plain.__contains__):
        try:
            storage = found.untyped_storage()
            sizes[storage.data_ptr()] = storage.nbytes()
            if found.is_leaf and (gradient := found.grad) is not None:
                storage = gradient.untyped_storage()
                sizes[storage.data_ptr()] = storage.nbytes()
        except RuntimeError:  # it may be sparse, left over from tracing, or just freed by another thread
            continue
    return sum(size for address, size in sizes.items() if address)


class MemoryWatch(Watcher):
    """A device's allocator counts for us. On a CPU, Python's tensors are counted between steps, and the C heap
    shows how much more was held during the step."""

    def __init__(self) -> None:
        self._heap_peak = 0
        self._period = 0

    def _note_heap(self) -> None:
        if device.is_cpu():
            self._heap_peak = max(self._heap_peak, _allocated())

    # A step is at its peak at one of these.
    backward_starts = backward_ends = optimizer_starts = _note_heap

    def held(self) -> int:
        return _in_live_tensors() if device.is_cpu() else device.memory_held()

    def end_step(self) -> tuple[int, int]:
        """The bytes held now, and the most since the last step."""
        if not device.is_cpu():
            peak, self._period = device.memory_peak(self._period), device.start_period()
            return self.held(), peak
        # In whole MiB: below that, the heap holds more than tensors.
        surplus, self._heap_peak = max(0, self._heap_peak - _allocated()) // MIB * MIB, 0
        held = self.held()
        return held, held + surplus
