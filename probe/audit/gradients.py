"""Follows one optimizer step's gradients at both ends: as autograd makes them, and as the optimizer gets them."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Callable

import torch

from zeromatrix.protocol.trace import FOLD_WIDTH

from .. import device
from ..engines.layout import Layout, Master, Weight
from ..tensors import ranks
from .folds import Folds
from .rounding import RoundedSum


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
    # The relative error that each fold got when its micro-steps were summed in the gradients' coarsest dtype.
    rounding: torch.Tensor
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
    def __init__(self, layout: Layout, eps: float, guarded: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        """`eps` is that of the coarsest dtype that the gradients pass through."""
        self._weights, self._eps, self._guarded = layout.optimized, eps, guarded
        self._numbers = {weight: number for number, weight in enumerate(self._weights)}
        self._replicas = max((ranks.count(weight.replicas) for weight in self._weights), default=1)
        self._hooks: dict[tuple[int, int], Any] = {}
        # These are by whether they lie on the host, as the optimizer's gradients do under offload.
        self._folds = {device.is_cpu(): Folds(self._weights, device.current())}
        self._sums: dict[bool, RoundedSum] = {}
        self._optimizer: dict[bool, torch.Tensor] = {}
        self._reached: set[bool] = set()
        self._micro_steps = 0
        # Off outside a backward pass, as `torch.autograd.grad` calls the hooks too.
        self._listening = False
        self.hooks_called = 0
        # The numbers of the weights for which autograd has ever made a gradient on this rank, be it all zeros.
        self.ever_reached: set[int] = set()

    def _folds_for(self, tensor: torch.Tensor) -> Folds:
        on_host = tensor.is_cpu
        if on_host not in self._folds:
            self._folds[on_host] = Folds(self._weights, tensor.device)
        return self._folds[on_host]

    def backward_starts(self) -> None:
        """Hooks anew where a weight has been unfrozen, or the script has added a hook, which must come first."""
        for number, weight in enumerate(self._weights):
            for at, leaf in enumerate(weight.leaves()):
                handle = self._hooks.get((number, at))
                if leaf.requires_grad and not (handle and list(leaf._backward_hooks or ())[-1:] == [handle.id]):
                    if handle:
                        handle.remove()
                    self._hooks[number, at] = leaf.register_hook(self._guarded(functools.partial(self._hook, number)))
        self._listening = True

    def _hook(self, number: int, gradient: torch.Tensor | None) -> None:
        if self._listening and gradient is not None:
            self.hooks_called += 1
            self.ever_reached.add(number)
            folds = self._folds_for(gradient)
            self._reached.add(gradient.is_cpu)
            folds.add(number, gradient.to_dense() if gradient.is_sparse else gradient)

    def backward_ends(self) -> None:
        self._listening = False
        self._micro_steps += bool(self._reached)
        for on_host, folds in self._folds.items():
            if on_host in self._reached:
                self._sums.setdefault(on_host, RoundedSum(self._eps)).add(folds.take())
        self._reached.clear()

    def discard(self) -> None:
        self._sums, self._micro_steps = {}, 0

    def optimizer_gets(self, gradients: list[tuple[Master, torch.Tensor]], factor: float) -> None:
        touched = {}
        for master, gradient in gradients:
            folds = touched[gradient.is_cpu] = self._folds_for(gradient)
            flat = gradient if master.pieces[0].size == gradient.numel() else gradient.reshape(-1)
            for piece in master.pieces:
                end = piece.start_in_master + piece.size
                values = flat if piece.size == flat.numel() else flat[piece.start_in_master : end]
                folds.add(self._numbers[piece.weight], values, piece.start, with_squares=True)
        for on_host, folds in touched.items():
            table = folds.take(with_squares=True)
            if factor != 1:
                table.mul_(factor)[:, -1].mul_(factor)
            self._optimizer[on_host] = self._optimizer[on_host].add_(table) if on_host in self._optimizer else table

    def step_ends(self) -> list[dict[Any, torch.Tensor]]:
        """Gives what must be on the host before `own_tables`."""
        sums, self._sums = self._sums, {}
        self._autograd = {on_host: each.exact for on_host, each in sums.items()}
        self._rounding = {on_host: each.squares() for on_host, each in sums.items()}
        return [self._autograd, self._rounding, self._optimizer]

    def own_tables(self) -> list[torch.Tensor]:
        """This rank's sums: autograd's, their rounding, and the optimizer's."""
        widths = ((self._autograd, FOLD_WIDTH + 1), (self._rounding, 2), (self._optimizer, FOLD_WIDTH + 1))
        self._autograd, self._rounding, self._optimizer = {}, {}, {}
        return [
            functools.reduce(torch.add, found.values())
            if found
            else torch.zeros(len(self._weights), width, dtype=torch.float32, device="cpu")
            for found, width in widths
        ]

    def gradients(self, tables: list[torch.Tensor], loss_scale: float) -> Gradients:
        """From the tables of all ranks together."""
        autograd, rounding, optimizer = tables
        micro_steps, self._micro_steps, scale = self._micro_steps, 0, loss_scale * self._replicas
        return Gradients(
            self._weights,
            autograd[:, :-1] if scale == 1 else autograd[:, :-1].div_(scale),
            autograd[:, -1].double().sqrt() / scale,
            optimizer[:, :-1],
            optimizer[:, -1].double().sqrt(),
            (rounding[:, 0] / rounding[:, 1]).double().sqrt().nan_to_num(0, 0, 0),
            micro_steps,
            self._replicas,
        )

    def stop(self) -> None:
        """Keeps its buffers: `leak` counts the memory once more, and freeing them would hide as much growth."""
        for handle in self._hooks.values():
            handle.remove()
