"""Tells each engine's audit what the engine, autograd and the torch optimizer do."""

from __future__ import annotations

import contextlib
import functools
import inspect
import time
from collections.abc import Iterable, Iterator
from typing import Any, Callable

import torch
import torch._dynamo
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..base.patching import Patches
from ..base.untraced import always_run, untraced
from ..engines.protocol import CLIPPING_FUNCTIONS, Adapter, Engine
from ..engines.weights import NamedWeights
from .audit import Audit
from .watcher import Watcher


class Observer:
    def __init__(
        self,
        watchers: Callable[[int], Iterable[Watcher]],
        on_step: Callable[[Audit], None] = lambda audit: None,
        on_error: Callable[[Exception], None] = lambda error: None,
    ) -> None:
        """`watchers` gives those of each engine, from its number. `on_error` hears first of the audit's exceptions."""
        self._watchers, self._on_step, self._on_error = watchers, on_step, on_error
        self.audits: list[Audit] = []
        # The time spent between steps, which is not the stack's.
        self.seconds = 0.0
        self._engines = 0
        self._backward_of: Audit | None = None
        self._stepping: Audit | None = None
        self._depth = 0
        self._stopped = False
        self._patches = Patches()
        self._patches.wrap(torch.autograd, "backward", always_run(self._autograd))
        for owner in (torch.nn.utils, torch.nn.utils.clip_grad):
            for name in CLIPPING_FUNCTIONS:
                self._patches.wrap(owner, name, untraced(self._clipping))
        self._optimizer_hook = register_optimizer_step_pre_hook(self.guarded(self._optimizer_starts))

    @property
    def stepped(self) -> list[Audit]:
        """The engine that has taken the most steps comes first."""
        return sorted((audit for audit in self.audits if audit.trajectory), key=lambda audit: -len(audit.trajectory))

    def follow(self, adapter: Adapter) -> None:
        """Audits each of the library's engines that starts from now on."""
        adapter.observe(self, self._patches)

    def attach(self, engine: Engine) -> Audit:
        """Audits an engine that has already started."""
        self.engine_starts(engine.weights)(engine)
        return self.audits[-1]

    def stop(self) -> None:
        self._patches.undo()
        self._optimizer_hook.remove()
        for audit in self.audits:
            audit.stop()
        self.audits, self._stopped = [], True

    def guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(*args: Any) -> Any:
            try:
                if not torch.is_grad_enabled():
                    return function(*args)
                with torch.no_grad():
                    return function(*args)
            except Exception as error:
                self._on_error(error)
                raise

        return torch._dynamo.disable(guarded)

    def engine_starts(self, weights: NamedWeights) -> Callable[[Engine], None]:
        if self._stopped:
            return lambda engine: None
        self._engines += 1
        watchers = self.guarded(list)(self._watchers(self._engines))
        for watcher in watchers:
            self.guarded(watcher.engine_starts)(weights)
        return self.guarded(functools.partial(self._engine_started, watchers))

    def _engine_started(self, watchers: list[Watcher], engine: Engine) -> None:
        if engine.optimizer is not None:
            self.audits.append(Audit(engine, watchers, self.guarded))
            engine.tell(_Events(self, self.audits[-1]), self._patches)
        for watcher in watchers:
            watcher.engine_started(engine)

    def _autograd(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss = args[0] if args else kwargs["tensors"]
        self.guarded(self._graph_built)(loss if isinstance(loss, (list, tuple)) else [loss])
        if self._depth:  # reentrant checkpointing
            return backward(*args, **kwargs)
        calls = self.guarded(self._autograd_starts)()
        self._depth += 1
        try:
            result = backward(*args, **kwargs)
        finally:
            self._depth -= 1
        self.guarded(self._autograd_ends)(calls, loss)
        return result

    def _graph_built(self, roots: Iterable[Any]) -> None:
        for audit in self.audits:
            audit.graph_built([root for root in roots if isinstance(root, torch.Tensor)])

    def _autograd_starts(self) -> list[int]:
        for audit in self.audits:
            audit.backward_starts()
        return [audit.gradients.hooks_called if audit.gradients else 0 for audit in self.audits]

    def _autograd_ends(self, calls: list[int], loss: Any) -> None:
        for audit, before in zip(self.audits, calls):
            audit.backward_ends()
            reached = audit.gradients.hooks_called > before if audit.gradients else len(self.audits) == 1
            if reached:
                audit.gradient_made()
            if not self._backward_of:
                audit.gradients_delivered()
            if reached and self._backward_of not in (None, audit):
                audit.lose_gradients("another engine's backward pass reaches its weights")
            elif reached and not self._backward_of:
                audit.add_loss(loss, audit.engine.arithmetic().autograd_loss_factor)

    def watch_editor(self, owner: Any, name: str) -> None:
        self._patches.wrap(owner, name, untraced(self._editing))

    def _editing(self, edit: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for audit in self.audits if not self._stepping else ():
            self.guarded(audit.edit_starts)()
        return edit(*args, **kwargs)

    def _clipping(self, clip: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(clip).bind(*args, **kwargs)
        if (given := call.arguments.get("parameters")) is not None:  # it may be a generator
            call.arguments["parameters"] = [given] if isinstance(given, torch.Tensor) else list(given)
        result = clip(*call.args, **call.kwargs)
        for audit in self.audits if not self._stepping else ():
            self.guarded(audit.engine.note_clipping)(call.arguments, result)
            audit.gradients_clipped(call.arguments.get("parameters") or ())
        return result

    def _optimizer_starts(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if self._stepping:
            self._stepping.optimizer_starts(optimizer, kwargs)

    def _timed(self, function: Callable[[], None]) -> None:
        start = time.perf_counter()
        self.guarded(function)()
        self.seconds += time.perf_counter() - start


class _Events:
    """One engine's `StepEvents`."""

    def __init__(self, observer: Observer, audit: Audit) -> None:
        self._observer, self._audit = observer, audit

    @contextlib.contextmanager
    def in_backward(self, loss: Any, share: int) -> Iterator[None]:
        self._audit.add_loss(loss, share)
        self._observer._backward_of = self._audit
        try:
            yield
        finally:
            self._observer._backward_of = None
        self._observer.guarded(self._audit.gradients_delivered)()

    def loss_is(self, loss: torch.Tensor | None) -> None:
        self._audit.replace_losses(loss)

    def gradients_zeroed(self, *, is_one_of_several: bool) -> None:
        self._audit.gradients_zeroed(is_one_of_several=is_one_of_several)

    def step_starts(self) -> None:
        self._observer._timed(self._audit.step_starts)
        self._observer._stepping = self._audit

    def optimizer_starts(self, optimizer: Any) -> None:
        self._observer.guarded(self._audit.optimizer_starts)(optimizer, {})

    def step_ends(self) -> None:
        observer = self._observer
        observer._stepping = None
        observer._timed(self._audit.step_ends)
        observer.guarded(observer._on_step)(self._audit)
