"""Follows one optimizer step's gradients at both ends: as autograd makes them, and as the optimizer gets them."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Callable

import torch

from .. import device
from ..engines.layout import Layout, Master, Weight
from ..tensors import ranks
from ..tensors.views import FOLD_WIDTH
from .folds import Folds


@dataclass(frozen=True)
class Gradients:
    """A row for each weight. All are unscaled."""

    weights: list[Weight]
    # The fold of autograd's gradient, summed over micro-steps and averaged over ranks.
    autograd_grad: torch.Tensor
    # The norm that this fold would have if its terms didn't cancel. Rounding errors are relative to that.
    uncancelled_norms: torch.Tensor
    # The fold of the gradient that the optimizer got, and that gradient's exact norm.
    optimizer_grad: torch.Tensor
    optimizer_norms: torch.Tensor
    # The backward passes of each rank, and the ranks, that went into each sum.
    micro_steps: int
    replicas: int

    @functools.cached_property
    def autograd_fold_norms(self) -> torch.Tensor:
        return row_norms(self.autograd_grad)

    @functools.cached_property
    def optimizer_fold_norms(self) -> torch.Tensor:
        return row_norms(self.optimizer_grad)

    @functools.cached_property
    def autograd_norms(self) -> torch.Tensor:
        """Exact where the optimizer got a multiple of autograd's gradient, and else an estimate."""
        own, optimizers = self.autograd_fold_norms, self.optimizer_fold_norms
        return torch.where(optimizers > 0, self.optimizer_norms * own / optimizers, own)


def row_norms(table: torch.Tensor) -> torch.Tensor:
    norms = torch.linalg.vector_norm(table, dim=1).double()
    # Where the squares may have left the range of fp32.
    extreme = ~((norms > 1e-15) & (norms < 1e15))
    norms[extreme] = torch.linalg.vector_norm(table[extreme].double(), dim=1)
    return norms


class GradientRecorder:
    def __init__(self, layout: Layout, guarded: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        self._weights, self._guarded = layout.optimized, guarded
        self._numbers = {weight: number for number, weight in enumerate(self._weights)}
        self._replicas = max((ranks.count(weight.replicas) for weight in self._weights), default=1)
        self._hooks: dict[int, Any] = {}
        # Under offload the optimizer's gradients lie on the host.
        self._folds = {device.kind(): Folds(self._weights, device.current())}
        self._autograd: dict[str, torch.Tensor] = {}
        self._optimizer: dict[str, torch.Tensor] = {}
        self._micro_steps = 0
        # Off outside a backward pass, as `torch.autograd.grad` calls the hooks too.
        self._listening = False
        self.hooks_called = 0

    def _folds_for(self, tensor: torch.Tensor) -> Folds:
        kind = tensor.device.type
        if kind not in self._folds:
            self._folds[kind] = Folds(self._weights, tensor.device)
        return self._folds[kind]

    def backward_starts(self) -> None:
        """Hooks anew where a weight has been unfrozen, or the script has added a hook, which must come first."""
        for number, weight in enumerate(self._weights):
            parameter, handle = weight.parameter, self._hooks.get(number)
            if parameter.requires_grad and (not handle or list(parameter._backward_hooks or ())[-1:] != [handle.id]):
                if handle:
                    handle.remove()
                self._hooks[number] = parameter.register_hook(self._guarded(functools.partial(self._hook, number)))
        self._listening = True

    def _hook(self, number: int, gradient: torch.Tensor | None) -> None:
        if self._listening and gradient is not None:
            self.hooks_called += 1
            self._folds_for(gradient).add(number, gradient.to_dense() if gradient.is_sparse else gradient)

    def backward_ends(self) -> None:
        self._listening = False
        self._micro_steps += 1
        for kind, folds in self._folds.items():
            _accumulate(self._autograd, kind, folds.take())

    def optimizer_gets(self, gradients: list[tuple[Master, torch.Tensor]], factor: float) -> None:
        touched = {}
        for master, gradient in gradients:
            folds = touched[gradient.device.type] = self._folds_for(gradient)
            flat = gradient if master.pieces[0].size == gradient.numel() else gradient.reshape(-1)
            for piece in master.pieces:
                end = piece.start_in_master + piece.size
                values = flat if piece.size == flat.numel() else flat[piece.start_in_master : end]
                folds.add(self._numbers[piece.weight], values, piece.start, with_squares=True)
        for kind, folds in touched.items():
            table = folds.take(with_squares=True)
            if factor != 1:
                table.mul_(factor)[:, -1].mul_(factor)
            _accumulate(self._optimizer, kind, table)

    def pending(self) -> list[dict[Any, torch.Tensor]]:
        """What must be on the host before `own_tables`."""
        return [self._autograd, self._optimizer]

    def own_tables(self) -> list[torch.Tensor]:
        """Ends the step, and gives this rank's sums for autograd and for the optimizer."""
        tables = [
            functools.reduce(torch.add, found.values())
            if found
            else torch.zeros(len(self._weights), FOLD_WIDTH + 1, dtype=torch.float32, device="cpu")
            for found in self.pending()
        ]
        self._autograd, self._optimizer = {}, {}
        return tables

    def gradients(self, autograd: torch.Tensor, optimizer: torch.Tensor, loss_scale: float) -> Gradients:
        """From the tables of all ranks together."""
        micro_steps, self._micro_steps, scale = self._micro_steps, 0, loss_scale * self._replicas
        return Gradients(
            self._weights,
            autograd[:, :-1] if scale == 1 else autograd[:, :-1].div_(scale),
            autograd[:, -1].double().sqrt() / scale,
            optimizer[:, :-1],
            optimizer[:, -1].double().sqrt(),
            micro_steps,
            self._replicas,
        )

    def stop(self) -> None:
        for handle in self._hooks.values():
            handle.remove()
        self._folds.clear()


def _accumulate(tables: dict[str, torch.Tensor], key: str, table: torch.Tensor) -> None:
    tables[key] = tables[key].add_(table) if key in tables else table
