"""The arrays of a trace. They are kept as bytes, since tensors would count as memory that the training holds."""

from __future__ import annotations

import ctypes
import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path

import torch

from zeromatrix.protocol.trace import HEADER

NUMPY_TYPES = {torch.float32: "<f4", torch.float64: "<f8", torch.int32: "<i4"}


class Table:
    """An array that grows along its first dimension."""

    def __init__(self) -> None:
        self._entries: list[bytes] = []
        self._shape: tuple[int, ...] = ()
        self._type = NUMPY_TYPES[torch.float32]

    @classmethod
    def of(cls, entry: torch.Tensor) -> Table:
        table = cls()
        table.append(entry)
        return table

    def append(self, entry: torch.Tensor) -> None:
        entry = entry.contiguous()
        self._shape, self._type = tuple(entry.shape), NUMPY_TYPES[entry.dtype]
        self._entries.append(ctypes.string_at(entry.data_ptr(), entry.numel() * entry.element_size()))

    @classmethod
    def of_entries(cls, entries: torch.Tensor) -> Table:
        table = cls()
        for entry in entries:
            table.append(entry)
        return table

    def as_tensor(self) -> torch.Tensor:
        dtype = next(dtype for dtype, name in NUMPY_TYPES.items() if name == self._type)
        data, shape = bytearray().join(self._entries), (len(self._entries), *self._shape)
        return (
            torch.frombuffer(data, dtype=dtype).view(shape) if data else torch.zeros(shape, dtype=dtype, device="cpu")
        )

    def as_npy(self) -> bytes:
        return _npy(self._type, (len(self._entries), *self._shape), b"".join(self._entries))


def _npy(kind: str, shape: tuple[int, ...], data: bytes) -> bytes:
    """A stack need not have a NumPy that works with its torch."""
    header = f"{{'descr': '{kind}', 'fortran_order': False, 'shape': {shape}}}\n".encode()
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header + data


def write(path: Path, header: str, tables: Mapping[str, Table]) -> None:
    text = header.encode()
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{HEADER}.npy", _npy("|u1", (len(text),), text))
        for name, table in tables.items():
            archive.writestr(f"{name}.npy", table.as_npy())
