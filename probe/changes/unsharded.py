"""FSDP2 keeps the whole of each weight on every rank. The script still finds the tensors that it was written for."""

from __future__ import annotations

import functools
from typing import Any

import torch

from .. import device
from ..base.patching import Patches, when_imported, wrap_everywhere


def apply(patches: Patches) -> None:
    when_imported("torch.distributed.fsdp", lambda module: wrap_everywhere(module, "fully_shard", _replicating))


def _replicating(shard: Any, /, *args: Any, **kwargs: Any) -> Any:
    return shard(*args, **{**kwargs, "mesh": _mesh_of_replicas(), "reshard_after_forward": False})


@functools.cache
def _mesh_of_replicas() -> Any:
    shape = torch.distributed.get_world_size(), 1
    return torch.distributed.device_mesh.init_device_mesh(device.kind(), shape, mesh_dim_names=("replicas", "shards"))
