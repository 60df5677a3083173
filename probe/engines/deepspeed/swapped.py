"""Masters and their state that lie on NVMe between steps. Their files are mapped, and only a sample is ever read."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import torch

from ..layout import Master


def mapped(path: str, size: int, dtype: torch.dtype) -> torch.Tensor:
    if os.path.getsize(path) < size * dtype.itemsize:  # mapping would make the file longer
        raise LookupError(f"{os.path.basename(path)} is shorter than its tensor")
    return torch.from_file(str(path), shared=True, size=size, dtype=dtype, device="cpu")


@dataclass(eq=False)
class SwappedMaster(Master):
    folder: str = ""
    size: int = 0

    def _wherever(self, tensor: Any) -> Any:
        if not torch.is_tensor(tensor) or tensor.numel() or not hasattr(tensor, "ds_id"):
            return tensor
        return mapped(os.path.join(self.folder, f"{tensor.ds_id}.tensor.swp"), self.size, tensor.dtype)

    @property
    def values(self) -> torch.Tensor:
        return self._wherever(self.tensor)

    @property
    def state(self) -> dict[str, Any]:
        return {key: self._wherever(value) for key, value in super().state.items()}
