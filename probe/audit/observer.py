"""Puts the audit into DeepSpeed and torch before a workload starts.

Frameworks differ in who calls `backward` and `step` and how often, but every one starts a DeepSpeedEngine, runs
`torch.autograd.backward`, and comes to `_take_model_step` once for each optimizer step.
"""

from __future__ import annotations

import functools
import inspect
import time
from typing import Any, Callable

import deepspeed
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from zeromatrix.protocol.jobs import TrainingJob

from ..base.patching import Patches
from ..base.reporter import Reporter
from ..blueprint import Blueprint
from ..handover.start import SameStart
from ..on_cpu import gathers_in_order
from . import advice
from .engine_audit import EngineAudit, loss_scale

# A script that calls one of these between backward and step has asked for another gradient than autograd's.
GRADIENT_EDITORS = [
    (torch.nn.utils, "clip_grad_norm_"),
    (torch.nn.utils, "clip_grad_value_"),
    (deepspeed.utils, "safe_set_full_grad"),
    (deepspeed.utils, "safe_set_local_grad"),
]


class Observer:
    """`on_start` is called with each engine that can train, and `on_step` with its audit after each optimizer step."""

    def __init__(
        self,
        reporter: Reporter,
        job: TrainingJob,
        on_start: Callable[[Any], None] = lambda engine: None,
        on_step: Callable[[EngineAudit], None] = lambda audit: None,
    ) -> None:
        self._reporter, self._checks, self._on_start, self._on_step = reporter, job.checks, on_start, on_step
        self._same_start = SameStart(job, reporter)
        self.audits: list[EngineAudit] = []
        self.blueprints: dict[EngineAudit, Blueprint] = {}
        # The time spent between steps, which is not the stack's.
        self.seconds = 0.0
        self._backward_of: EngineAudit | None = None
        self._stepping: EngineAudit | None = None
        self._in_step = False
        self._depth = 0
        self._patches = Patches()
        self._patches.wrap(deepspeed.DeepSpeedEngine, "__init__", self._starting)
        self._patches.wrap(torch.autograd, "backward", self._autograd)
        for owner, name in GRADIENT_EDITORS:
            self._patches.wrap(owner, name, functools.partial(self._editing, name))
        self._optimizer_hook = register_optimizer_step_pre_hook(self._guarded(self._optimizer_starts))

    @property
    def stepped(self) -> list[EngineAudit]:
        """The engine that has taken the most steps comes first."""
        return sorted((audit for audit in self.audits if audit.trajectory), key=lambda audit: -len(audit.trajectory))

    def stop(self) -> None:
        self._patches.undo()
        self._optimizer_hook.remove()
        for audit in self.audits:
            audit.stop()
        self.audits, self.blueprints = [], {}

    def _guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The probe's own code, called by the workload's: its exception must not pass for the stack's or be caught."""

        def guarded(*args: Any) -> Any:
            try:
                with torch.no_grad():
                    return function(*args)
            except Exception as error:
                self._reporter.end(error)

        return guarded

    def _starting(self, start: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
        self._reporter.publish(phase="init", doing="starting the engine")
        signature = inspect.signature(start)
        named = signature.bind_partial(engine, *args, **kwargs).arguments
        if kwargs.get("model_parameters") is not None:  # it may be a generator
            named["model_parameters"] = kwargs["model_parameters"] = list(kwargs["model_parameters"])
        blueprint = self._guarded(Blueprint)({**kwargs, **named})
        buffers = self._guarded(advice.fp32_buffers)(blueprint.model)
        self._guarded(self._same_start.engine_starts)(blueprint.model, named.get("mpu") is not None)
        start(engine, *args, **kwargs)
        self._guarded(self._same_start.engine_started)()
        if getattr(engine, "basic_optimizer", None) is not None:  # else it is frozen, as DPO's reference model is
            self._guarded(self._attach)(engine, blueprint, buffers)

    def _attach(self, engine: Any, blueprint: Blueprint, buffers: dict[str, torch.Tensor]) -> None:
        self._reporter.remark(*advice.on(engine, buffers))
        audit = EngineAudit(engine, blueprint.given_to_optimizer(), self._checks, self._guarded)
        self.audits.append(audit)
        self.blueprints[audit] = blueprint
        for name, wrapper in (
            ("backward", self._backward),
            ("step", self._step),
            ("_take_model_step", self._model_step),
        ):
            self._patches.wrap_method(engine, name, functools.partial(wrapper, audit))
        self._on_start(engine)

    def _backward(self, audit: EngineAudit, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss = args[0] if args else kwargs.get("loss")
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            share = audit.engine.gradient_accumulation_steps() if kwargs.get("scale_wrt_gas", True) else 1
            audit.losses.append(loss.detach().float() / share)
        self._backward_of = audit
        try:
            return backward(*args, **kwargs)
        finally:
            self._backward_of = None

    def _autograd(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._depth:  # reentrant checkpointing
            return backward(*args, **kwargs)
        calls = self._guarded(self._autograd_starts)()
        self._depth += 1
        try:
            result = backward(*args, **kwargs)
        finally:
            self._depth -= 1
        self._guarded(self._autograd_ends)(calls, args[0] if args else kwargs["tensors"])
        return result

    def _autograd_starts(self) -> list[int]:
        for audit in self.audits:
            audit.backward_starts()
        return [audit.watch.hooks_called if audit.watch else 0 for audit in self.audits]

    def _autograd_ends(self, calls: list[int], loss: Any) -> None:
        for audit, before in zip(self.audits, calls):
            audit.backward_ends()
            reached = audit.watch.hooks_called > before if audit.watch else len(self.audits) == 1
            if reached and self._backward_of not in (None, audit):
                audit.lose_gradients("another engine's backward pass reaches its weights")
            elif reached and not self._backward_of and isinstance(loss, torch.Tensor) and loss.numel() == 1:
                # A pipeline engine has already divided it by the accumulation.
                share = 1 if audit.engine.pipeline_parallelism else audit.engine.gradient_accumulation_steps()
                audit.losses.append(loss.detach().float() / (share * loss_scale(audit.engine)))

    def _editing(self, name: str, edit: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for audit in self.audits if not self._stepping else ():
            # Under ZeRO the module's weights have no gradient by now, and clipping them does nothing.
            if name.startswith("safe_") or any(each.grad is not None for each in audit.engine.module.parameters()):
                audit.lose_gradients(f"the script changes the gradients itself, with {name}")
        return edit(*args, **kwargs)

    def _optimizer_starts(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if self._stepping:
            self._stepping.optimizer_starts(optimizer, kwargs)

    def _model_step(self, audit: EngineAudit, step: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._timed(audit.step_starts)
        self._stepping = audit
        with gathers_in_order():
            step(*args, **kwargs)
        if not self._in_step:  # a pipeline engine has no `step`
            self._step_ended(audit)

    def _step(self, audit: EngineAudit, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._in_step = True
        try:
            result = step(*args, **kwargs)
        finally:
            self._in_step = False
        if self._stepping:
            self._step_ended(audit)
        return result

    def _step_ended(self, audit: EngineAudit) -> None:
        self._stepping = None
        self._timed(audit.step_ends)
        self._guarded(self._on_step)(audit)

    def _timed(self, function: Callable[[], None]) -> None:
        start = time.perf_counter()
        self._guarded(function)()
        self.seconds += time.perf_counter() - start
