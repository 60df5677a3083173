"""Traces what no optimizer moves: buffers, a second model such as an EMA, and what an evaluation gets and gives."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any, Callable

import torch
import torch._dynamo

from zeromatrix.protocol.trace import DESCRIBING, OBSERVATION_WIDTH, Observation, ObservedKind

from ..audit.watcher import AuditedStep, Watcher
from ..base.models import models_beside, name_of
from ..base.objects import live_objects
from ..engines.protocol import Engine
from ..engines.weights import saved_buffers
from ..tensors.views import stored, to_host
from .inputs import MASK, named_tensors, without_padding
from .sketches import dtype_name, fold_of

MOST_BUFFERS, MOST_TENSORS, VALUES_OF_EACH = 256, 128, 64
Key = tuple[ObservedKind, str, str, int]


@functools.cache
def _signs(count: int) -> torch.Tensor:
    draws = torch.rand(count, OBSERVATION_WIDTH, generator=torch.Generator().manual_seed(0), device="cpu")
    return (draws - 0.5).sign().double()


class SurroundingsWatch(Watcher):
    """`is_compiled` is asked after the first step."""

    def __init__(self, is_compiled: Callable[[], bool]) -> None:
        self.observations: list[Observation] = []
        self.sketches: list[list[float]] = []
        # Set while the probe itself calls the model.
        self.is_muted = False
        self._is_compiled = is_compiled
        self._steps = 0
        self._others: list[tuple[str, weakref.ref[Any]]] = []
        self._running: dict[Key, torch.Tensor] = {}
        self._hook: Any = None

    def engine_started(self, engine: Engine) -> None:
        self._engine = engine

    def step_ends(self, step: AuditedStep) -> None:
        self._steps += 1
        if self._steps == 1:
            self._look_around()
        for name, buffer in list(saved_buffers(self._engine.module).items())[:MOST_BUFFERS]:
            self._add("buffer", name, [buffer])
        # They count only if they move, as an EMA inside the model does.
        frozen = [weight for weight in self._engine.module.parameters() if not weight.requires_grad]
        self._add("model", "in the frozen weights", frozen)
        for name, reference in self._others:
            if (other := reference()) is not None:
                self._add("model", name, other.parameters() if hasattr(other, "parameters") else other.shadow_params)
        self.close_step(self._steps)

    def _look_around(self) -> None:
        averages = live_objects(lambda kind: "EMA" in kind.__name__ or "MovingAverage" in kind.__name__)
        others = [*models_beside(self._engine.module), *(one for one in averages if hasattr(one, "shadow_params"))]
        self._others = [(name_of(other), weakref.ref(other)) for other in others]
        # A compiled model would be compiled again for the hook, but not if that is on the wrapper around it.
        if getattr(self._engine.entry, "_compiled_call_impl", None) is None:
            watched = self._engine.entry if self._is_compiled() else self._engine.module
            self._hook = watched.register_forward_hook(self._returns, with_kwargs=True)

    def _add(self, kind: ObservedKind, name: str, tensors: Iterable[Any]) -> None:
        """Models of one name are added up, and so are a model's tensors, as their order means nothing."""
        own = [stored(getattr(tensor, "ds_tensor", tensor)) for tensor in tensors]
        plain = [tensor for tensor in own if _is_plain(tensor)]
        if not plain:
            return
        key = kind, name, dtype_name(plain[0].dtype), sum(tensor.numel() for tensor in plain)
        rows = [_some_values(tensor).to(self._engine.device) for tensor in plain[:: len(plain) // MOST_TENSORS + 1]]
        if key in self._running:
            rows.append(self._running[key])
        self._running[key] = torch.cat(rows)

    def _returns(self, module: torch.nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        """Only the first call after a step: what `generate` passes later depends on what it has drawn."""
        if torch._dynamo.is_compiling() or torch.is_grad_enabled() or module.training or self._running or self.is_muted:
            return
        inputs = named_tensors({**dict(enumerate(args)), **kwargs})
        given = [(name, tensor) for name, tensor in inputs if not any(word in name for word in DESCRIBING)]
        floats = [(name, tensor) for name, tensor in named_tensors(output) if tensor.is_floating_point()]
        returned = [(name, without_padding(tensor, kwargs.get(MASK))) for name, tensor in floats[:1]]
        parts: dict[ObservedKind, Any] = {"evaluation input": given, "evaluation output": returned}
        for kind, tensors in parts.items():
            for name, tensor in tensors:
                # A fold of few values would give a sample away.
                if _is_plain(tensor) and tensor.numel() >= 4 * OBSERVATION_WIDTH:
                    key = kind, name, dtype_name(tensor.dtype), tensor.numel()
                    self._running[key] = fold_of(tensor.float().nan_to_num(0, 0, 0).clamp(-1e4, 1e4))

    def close_step(self, step: int) -> None:
        """An evaluation counts to the step that follows it, which may be one that never comes."""
        to_host(self._running)
        for (kind, name, dtype, size), values in self._running.items():
            width = VALUES_OF_EACH if kind in ("buffer", "model") else len(values)
            sketch = values.double().view(-1, width).sum(0) @ _signs(width)
            self.add(Observation(kind, name, step, dtype, size), sketch.tolist())
        self._running = {}

    def add(self, observation: Observation, sketch: list[float]) -> None:
        self.observations.append(observation)
        self.sketches.append(sketch)

    def stop(self) -> None:
        if self._hook:
            self._hook.remove()


def _is_plain(tensor: Any) -> bool:
    is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_ordinary and bool(tensor.numel()) and not (tensor.is_meta or tensor.is_complex() or tensor.is_quantized)


def _some_values(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().reshape(-1)
    values = flat[:: max(1, len(flat) // VALUES_OF_EACH)][:VALUES_OF_EACH].float().nan_to_num(0, 0, 0)
    return torch.nn.functional.pad(values, (0, VALUES_OF_EACH - len(values)))
