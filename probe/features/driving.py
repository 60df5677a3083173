"""Watches how a script drives its engine, so that the `settings` check can drive a small model alike."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import deepspeed
import torch


@dataclass
class Driving:
    calls_backward: bool = False
    sets_boundary: bool = False
    scales_itself: bool = False
    # Some term of the loss reaches a weight without passing the engine's output.
    bypasses: bool = False
    # The autograd nodes of the engine's outputs since the last backward pass.
    outputs: list[Any] = field(default_factory=list)

    @property
    def driver(self) -> str:
        if not self.calls_backward:
            return "loss.backward"
        return "trainer" if self.scales_itself else "accelerate" if self.sets_boundary else "engine"


def driving_of(engine: Any) -> Driving:
    return vars(engine).setdefault("_zeromatrix_driving", Driving())


def watch() -> None:
    """Call it before the script starts an engine."""
    engines = deepspeed.DeepSpeedEngine
    forward, backward, step = engines.forward, engines.backward, engines.step
    set_boundary = engines.set_gradient_accumulation_boundary

    @functools.wraps(forward)
    def watched_forward(engine: Any, *arguments: Any, **options: Any) -> Any:
        output = forward(engine, *arguments, **options)
        if engine.global_steps == 0 and not torch.compiler.is_compiling():
            driving_of(engine).outputs += [each.grad_fn for each in _tensors(output) if each.grad_fn]
        return output

    @functools.wraps(backward)
    def watched_backward(engine: Any, loss: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        driving = driving_of(engine)
        driving.calls_backward = True
        driving.scales_itself |= options.get("scale_wrt_gas") is False
        if driving.outputs:
            driving.bypasses |= _bypasses(loss, driving.outputs, engine)
            driving.outputs = []
        return backward(engine, loss, *arguments, **options)

    @functools.wraps(step)
    def watched_step(engine: Any, *arguments: Any, **options: Any) -> Any:
        driving_of(engine).outputs = []
        return step(engine, *arguments, **options)

    @functools.wraps(set_boundary)
    def watched_boundary(engine: Any, *arguments: Any, **options: Any) -> Any:
        driving_of(engine).sets_boundary = True
        return set_boundary(engine, *arguments, **options)

    engines.forward, engines.backward, engines.step = watched_forward, watched_backward, watched_step
    engines.set_gradient_accumulation_boundary = watched_boundary


def _tensors(output: Any) -> Iterator[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        yield output
    elif isinstance(output, (Mapping, list, tuple)):
        for each in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors(each)


def _bypasses(loss: torch.Tensor, outputs: list[Any], engine: Any) -> bool:
    weights = {id(parameter) for parameter in engine.module.parameters()}
    seen, waiting = set(outputs), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if id(getattr(node, "variable", None)) in weights:
                return True
            waiting += [earlier for earlier, _ in node.next_functions]
    return False
