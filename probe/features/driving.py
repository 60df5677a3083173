"""Watches how a script drives its engine, so that the `settings` check can drive a small model alike."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

import torch

from ..base.patching import wrap


class Driving:
    def __init__(self, engine: Any) -> None:
        self._sets_boundary = self._scales_itself = False
        self._calls_backward = bool(engine.pipeline_parallelism)  # which does so itself
        # Some term of the loss reaches a weight without passing the engine's output.
        self.bypasses = False
        self._weights = {id(parameter) for parameter in engine.module.parameters()}
        # The autograd nodes of the engine's outputs since the last backward pass.
        self._outputs: list[Any] = []
        self._hook = engine.register_forward_hook(self._forward_ended)
        wrap(engine, "backward", self._backward)
        wrap(engine, "set_gradient_accumulation_boundary", self._set_boundary)

    @property
    def driver(self) -> str:
        if not self._calls_backward:
            return "loss.backward"
        if self._scales_itself:
            return "trainer"
        return "accelerate" if self._sets_boundary else "engine"

    def first_step_ended(self) -> None:
        """One step shows the shape of the loss, and the later ones are timed."""
        self._hook.remove()
        self._outputs = []

    def _forward_ended(self, engine: Any, inputs: Any, output: Any) -> None:
        if not torch._dynamo.is_compiling():
            self._outputs += [tensor.grad_fn for tensor in _tensors(output) if tensor.grad_fn]

    def _set_boundary(self, set_boundary: Any, *args: Any, **kwargs: Any) -> Any:
        self._sets_boundary = True
        return set_boundary(*args, **kwargs)

    def _backward(self, backward: Any, *args: Any, **kwargs: Any) -> Any:
        self._calls_backward = True
        self._scales_itself |= kwargs.get("scale_wrt_gas") is False
        if self._outputs:
            self.bypasses |= self._reaches_a_weight(args[0] if args else kwargs.get("loss"))
            self._outputs = []
        return backward(*args, **kwargs)

    def _reaches_a_weight(self, loss: Any) -> bool:
        seen, waiting = set(self._outputs), [getattr(loss, "grad_fn", None)]
        while waiting:
            node = waiting.pop()
            if node is not None and node not in seen:
                seen.add(node)
                if id(getattr(node, "variable", None)) in self._weights:
                    return True
                waiting += [earlier for earlier, _ in node.next_functions]
        return False


def _tensors(output: Any) -> Iterator[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        yield output
    elif isinstance(output, (Mapping, list, tuple)):
        for each in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors(each)
    elif is_dataclass(output):
        yield from _tensors(vars(output))
