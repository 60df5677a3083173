"""Joins what the ranks have seen of a step into figures of whole weights, and of the whole model."""

from __future__ import annotations

import torch

from .. import device
from ..engines.layout import Layout, RowGroups
from ..tensors import ranks


class Joining:
    def __init__(self, layout: Layout) -> None:
        weights = layout.optimized
        self._replicas = RowGroups([weight.replicas for weight in weights])
        self._partitions = RowGroups([weight.partitioned_over for weight in weights])
        self._are_alike = all(weight.partitioned_over is weight.replicas for weight in weights)
        self._tied = RowGroups([weight.tied for weight in weights], [weight.name for weight in weights])
        self._splits = RowGroups([weight.split and weight.split.among for weight in weights])
        self._pipeline = layout.mesh.pipeline
        self._counted = torch.tensor([not (each.is_second_copy and each.tied) for each in weights], device="cpu")

    def tables(self, own: list[torch.Tensor]) -> list[torch.Tensor]:
        """The first two are autograd's, and are summed over the ranks. The others hold pieces, which are joined."""
        if not (self._replicas or self._tied or self._splits):
            return own
        joined, width = torch.cat(own, dim=1).to(device.current()), own[0].shape[1] + own[1].shape[1]
        if self._are_alike:
            self._replicas.reduce(joined)
        else:
            self._replicas.reduce(joined[:, :width])
            self._partitions.reduce(joined[:, width:])
        self._tied.reduce(joined[:, :width])
        self._splits.reduce(joined)
        return list(joined.cpu().split([table.shape[1] for table in own], dim=1))

    def norms(self, *of_weights: torch.Tensor) -> list[float]:
        """From the norm of each of this stage's weights."""
        own = [float(norms[self._counted].norm()) for norms in of_weights]
        stages = torch.tensor(ranks.gathered(own, self._pipeline), dtype=torch.float64, device="cpu")
        return stages.norm(dim=0).tolist()
