"""Tests whether the loss of one sample depends on the others in its micro-batch, as with in-batch negatives.

A sum or a mean of the samples' own losses has no second derivative across two rows. That holds for a wrong
normalization too, so this can't excuse one. Where the other samples enter without a gradient, as a momentum encoder's
keys do, it shows as a product with a row and a column for each sample.
"""

from __future__ import annotations

import contextlib
from collections import deque
from typing import Any

import torch

from ..audit.watcher import Watcher
from ..engines.protocol import Engine
from .inputs import named_tensors
from .techniques import graph_nodes

# Of the second derivative within the first row.
LEAST_SHARE = 1e-3
# The very last may not reach the loss, as with the pooler of BERT.
LAST_LAYERS = 8


class JoinedRowsWatch(Watcher):
    """It asks at the output of the last layer with weights, as few kernels before that have a second derivative."""

    def __init__(self) -> None:
        self.joins_samples = False
        self._sizes: set[int] = set()
        self._outputs: deque[torch.Tensor] = deque(maxlen=LAST_LAYERS)
        self._hooks: list[Any] = []

    def engine_started(self, engine: Engine) -> None:
        layers = [layer for layer in engine.module.modules() if not list(layer.children()) and list(layer.parameters())]
        self._hooks = [layer.register_forward_hook(self._returns) for layer in layers]

    def _returns(self, layer: torch.nn.Module, args: Any, output: Any) -> None:
        for _, tensor in named_tensors(output)[:1]:
            if tensor.grad_fn is not None and tensor.dim() > 1 and len(tensor) in self._sizes - {1}:
                self._outputs.append(tensor)

    def forward_starts(self, arguments: dict[Any, Any]) -> None:
        self._sizes |= {len(tensor) for _, tensor in named_tensors(arguments)}

    def graph_built(self, roots: list[torch.Tensor]) -> None:
        nodes = graph_nodes(roots) if self._outputs else set()
        output = next((output for output in reversed(self._outputs) if output.grad_fn in nodes), None)
        self._outputs.clear()
        self.stop()
        if output is None:
            return
        if any(_scores_each_against_each(node, output) for node in nodes):
            self.joins_samples = True
            return
        with contextlib.suppress(RuntimeError), torch.enable_grad():  # a linear loss has no second derivative
            (first,) = torch.autograd.grad(roots, output, create_graph=True)
            signs = torch.randn(first[0].shape, generator=torch.Generator().manual_seed(0), device="cpu")
            (second,) = torch.autograd.grad((first[0] * signs.to(first)).sum(), output, retain_graph=True)
            self.joins_samples = bool(second[1:].float().norm() > LEAST_SHARE * second[0].float().norm())

    def stop(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _scores_each_against_each(node: Any, output: torch.Tensor) -> bool:
    if type(node).__name__ != "MmBackward0" or node._sequence_nr() <= output.grad_fn._sequence_nr():
        return False
    has_constant_side = any(source is None for source, _ in node.next_functions)
    return has_constant_side and list(node._input_metadata[0].shape) == [len(output)] * 2
