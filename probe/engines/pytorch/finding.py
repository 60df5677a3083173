"""Notices each training that a script starts. torch has no object for one, so that is an optimizer and its model.

It starts at the first call of a module that has some of the optimizer's weights: by then the script has wrapped and
loaded its model.
"""

from __future__ import annotations

import functools
import gc
import weakref
from typing import Any, Callable

import torch
import torch._dynamo
from torch.nn import Module

from ... import device
from ...base.imports import is_the_users
from ...base.models import outermost_modules
from ...base.patching import Patches
from ...base.sites import call_site
from ..protocol import Listener
from .engine import TorchEngine
from .stepping import Stepping
from .weights import fsdp_groups, reshard

# The attribute under which each wrapper has the model.
WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
}
MOST_OPTIMIZERS = 8


class Finder:
    def __init__(self, listener: Listener, patches: Patches) -> None:
        self._listener, self._stepping = listener, Stepping(patches)
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._waiting: list[weakref.ref[Any]] = []
        self._plain_call = Module.__call__
        # The sites of the calls that are no part of the training, as `Adapting.trials` has them.
        self.trials: tuple[str, ...] = ()
        patches.wrap(torch.optim.Optimizer, "__init__", self._making_optimizer)
        patches.wrap(torch, "compile", self._compiling)
        patches.on_undo(self._stop_waiting)

    def announce(self, engine: TorchEngine) -> None:
        self._waiting = [each for each in self._waiting if each() not in (None, engine.optimizer)]
        self._listen(bool(self._waiting))
        engine.follow(self._stepping)
        device.follow(engine.device)
        self._listener.engine_starts(engine.weights)(engine)

    def _stop_waiting(self) -> None:
        self._waiting = []
        self._listen(False)

    def _listen(self, listens: bool) -> None:
        """Only while an optimizer waits, and never inside a module's call, where Dynamo would trace it."""

        def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch._dynamo.is_compiling():
                return self._plain_call(module, *args, **kwargs)
            return self._outermost(module, lambda: self._plain_call(module, *args, **kwargs))

        Module.__call__ = call if listens else self._plain_call

    def _making_optimizer(self, start: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        start(optimizer, *args, **kwargs)
        self._optimizers.add(optimizer)
        self._waiting.append(weakref.ref(optimizer))
        self._listen(True)

    def _compiling(self, compile: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Inside a compiled function of the script's, no module is really called."""
        listening, Module.__call__ = Module.__call__, self._plain_call  # a compiled module keeps the one that it finds
        try:
            compiled = compile(*args, **kwargs)
        finally:
            Module.__call__ = listening
        code = getattr(next(iter(args), None), "__code__", None)
        if code is None or hasattr(args[0], "__self__") or not is_the_users(code.co_filename):
            return compiled

        def calling(*args: Any, **kwargs: Any) -> Any:
            if torch._dynamo.is_compiling() or Module.__call__ is self._plain_call:
                return compiled(*args, **kwargs)
            return self._outermost(None, lambda: compiled(*args, **kwargs))

        return functools.wraps(compiled)(calling)

    def _outermost(self, module: Module | None, call: Callable[[], Any]) -> Any:
        self._listen(False)
        try:
            if torch.is_grad_enabled():
                self._listener.guarded(self._start)(module)
            self._listen(False)
            return call()
        finally:
            self._listen(any(each() for each in self._waiting))

    def _start(self, called: Module | None) -> None:
        if not self._optimizers_of(called) or any(
            f"{' '.join(call_site())} ".startswith(f"{site} ") for site in self.trials
        ):
            return
        if called is not None:
            reshard(called)
        gc.collect()  # a framework may have replaced its first optimizer
        optimizers = self._optimizers_of(called)
        # One that another has in an attribute is stepped by that.
        inner = {id(value) for each in optimizers for value in vars(each).values()}
        outer = [each for each in optimizers if id(each) not in inner]
        self._waiting = [each for each in self._waiting if each() not in optimizers]
        unknown = "an optimizer for each weight" if len(outer) > MOST_OPTIMIZERS else ""
        outermost = _outermost_modules({key for each in outer for key in _weights_of(each)})
        trained = {key for each in self._optimizers for key in _weights_of(each)}
        for optimizer in outer[:1] if unknown else outer:
            own = _weights_of(optimizer)
            holders = [each for each in outermost if not own.isdisjoint(map(id, each.parameters()))]
            models, wrappers = zip(*map(_unwrapped, holders)) if holders else ((), ())
            model = models[0] if len(models) == 1 else torch.nn.ModuleList(models)
            entry = model if called is None else called
            wrapping = [each for own_wrappers in wrappers for each in own_wrappers]
            self.announce(TorchEngine(entry, model, optimizer, wrapping, trained - own, unknown))

    def _optimizers_of(self, called: Module | None) -> list[Any]:
        optimizers = [optimizer for each in self._waiting if (optimizer := each())]
        if called is None:
            return optimizers
        shards = [each.sharded_param for group in fsdp_groups(called) for each in group.fsdp_params]
        weights = set(map(id, [*called.parameters(), *shards]))
        return [each for each in optimizers if not weights.isdisjoint(_weights_of(each))]


def _weights_of(optimizer: Any) -> set[int]:
    return {id(each) for group in optimizer.param_groups for each in group["params"]}


def _outermost_modules(weights: set[int]) -> list[Module]:
    """Those that hold some of these weights and lie in no other module, the largest first."""
    tops = {top: weights.intersection(map(id, top.parameters())) for top in outermost_modules()}
    found: list[Module] = []
    covered: set[int] = set()
    # By their names too, as the collector's order may differ between ranks.
    for top in sorted(tops, key=lambda each: (-len(tops[each]), [name for name, _ in each.named_parameters()])):
        if not tops[top] <= covered:
            found.append(top)
            covered |= tops[top]
    return found


def _unwrapped(module: Module) -> tuple[Module, list[Module]]:
    wrappers = []
    while name := next((WRAPPERS[kind.__name__] for kind in type(module).__mro__ if kind.__name__ in WRAPPERS), ""):
        wrappers.append(module)
        module = getattr(module, name)
    return module, wrappers
