"""A module's weights, of which FSDP2 keeps a stretch of rows on each rank, as a DTensor."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...tensors import ranks
from ...tensors.views import stored
from ..layout import Weight
from ..weights import NamedWeights


def is_distributed(tensor: Any) -> bool:
    return hasattr(tensor, "_local_tensor")


def fsdp_groups(module: torch.nn.Module) -> list[Any]:
    """FSDP2's own record of each set of weights that it gathers together."""
    states = [each._get_fsdp_state() for each in module.modules() if hasattr(each, "_get_fsdp_state")]
    groups = [
        group
        for state in states
        for group in (state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group])
    ]
    return list({id(group): group for group in groups if group}.values())


def reshard(module: torch.nn.Module) -> None:
    """After a forward pass, a module may hold gathered weights in place of those that the optimizer has."""
    for each in module.modules():
        if hasattr(each, "_get_fsdp_state"):
            each.reshard()


def _first_row(sharded: Any) -> int:
    group = sharded.device_mesh.get_group(sharded.device_mesh.ndim - 1)
    return min(len(sharded), ranks.rank_in(group) * -(-len(sharded) // ranks.count(group)))


class TorchWeights(NamedWeights):
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__(module)
        self._sharded = {name: each for name, each in module.named_parameters() if is_distributed(each)}

    def tensor(self, name: str) -> torch.Tensor:
        return self._sharded[name] if name in self._sharded else super().tensor(name)

    def is_sharded(self, name: str) -> bool:
        return name in self._sharded

    def release(self) -> None:
        reshard(self.module)

    @contextlib.contextmanager
    def gathered(self, tensor: Any, writes: bool = False) -> Iterator[torch.Tensor]:
        if not is_distributed(tensor):
            yield tensor
            return
        own, first = stored(tensor).data, _first_row(tensor)
        whole = ranks.on_device(own.new_zeros(tensor.shape))
        whole[first : first + len(own)] = own
        ranks.reduce(whole, tensor.device_mesh.get_group(tensor.device_mesh.ndim - 1))
        whole = whole.to(own.dtype)
        yield whole
        if writes:
            own.copy_(whole[first : first + len(own)])


@dataclass(eq=False)
class FsdpWeight(Weight):
    # FSDP2's own records of it. A tied weight has one in each group that gathers it.
    records: Sequence[Any] = ()

    @property
    def holders(self) -> tuple[ranks.Group, ranks.Group, ranks.Group]:
        """Each shard lies on one rank, unless the mesh has a dimension of replicas too."""
        mesh = self.parameter.device_mesh
        return mesh.get_group(0) if mesh.ndim > 1 else None, None, None

    @property
    def is_sharded(self) -> bool:
        return True

    @property
    def stays_whole(self) -> bool:
        return False

    def leaves(self) -> list[torch.Tensor]:
        return [record._unsharded_param for record in self.records if hasattr(record, "_unsharded_param")]

    def part(self) -> torch.Tensor | None:
        return None

    def shard(self) -> tuple[int, torch.Tensor]:
        return _first_row(self.parameter) * math.prod(self.shape[1:]), stored(self.parameter).data
