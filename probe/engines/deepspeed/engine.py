"""A DeepSpeedEngine behind the protocol.

Frameworks differ in who calls `backward` and `step` and how often, but every one comes to `_take_model_step` once for
each optimizer step.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_set_full_fp32_param

from ...base.patching import Patches
from ..layout import Layout, UnknownLayout
from ..protocol import Arithmetic, Checkpoints, StepEvents
from ..weights import NamedWeights
from . import advice
from .blueprint import Blueprint
from .checkpoints import ZeroCheckpoints
from .layout import layout_of
from .on_cpu import gathers_in_order
from .releasing import release
from .settings import loss_scale, settings_of
from .weights import ZeroWeights


class ZeroEngine:
    def __init__(self, native: Any, blueprint: Blueprint) -> None:
        self.native, self.module, self.device = native, native.module, native.device
        self.optimizer = getattr(native, "basic_optimizer", None)
        self.stage = int(native.zero_optimization_stage())
        self.weights: NamedWeights = ZeroWeights(native.module, blueprint.is_split)
        self.checkpoints: Checkpoints = ZeroCheckpoints(native, self._started_anew)
        self._blueprint = blueprint
        self._layout: Layout | None = None
        self._destroyed = False

    def _started_anew(self) -> ZeroEngine:
        native = self._blueprint.start()
        if self.native.lr_scheduler is None:  # Lightning takes it from the engine, to step and save it itself
            native.lr_scheduler = None
        return ZeroEngine(native, self._blueprint)

    @property
    def scheduler(self) -> Any:
        return self.native.lr_scheduler

    @property
    def dtype(self) -> torch.dtype:
        if self.native.bfloat16_enabled():
            return torch.bfloat16
        return torch.float16 if self.native.fp16_enabled() else next(self.module.parameters()).dtype

    def layout(self) -> Layout:
        if self.optimizer is None:
            raise UnknownLayout("the engine has no optimizer")
        self._layout = self._layout or layout_of(self.native, self._blueprint.given_to_optimizer())
        return self._layout

    @functools.cached_property
    def _eps(self) -> float:
        native = self.native
        dtypes = {
            native.communication_data_type,
            *(each.dtype for each in self.module.parameters() if each.requires_grad),
        }
        if getattr(native, "torch_autocast_enabled", bool)():
            dtypes.add(native.torch_autocast_dtype() or torch.bfloat16)
        return max(torch.finfo(dtype).eps for dtype in {*dtypes, native.get_data_types()[1]} - {None})

    def arithmetic(self) -> Arithmetic:
        native = self.native
        accumulation, scale = native.gradient_accumulation_steps(), loss_scale(native)
        traced = getattr(native, "_is_compiled_autograd_enabled", False)
        quantized = getattr(native._config.zero_config, "zero_quantized_gradients", False)
        return Arithmetic(
            accumulation,
            scale,
            # A pipeline has already divided its losses by the accumulation.
            scale * (1 if native.pipeline_parallelism else accumulation),
            native.skipped_steps,
            native.gradient_clipping(),
            self._eps,
            "compiled autograd would trace the probe's hooks" if traced else "",
            "ZeRO++ rounds the gradients to 4 bits on purpose" if quantized else "",
        )

    def settings(self) -> dict[str, str]:
        return settings_of(self.native)

    def advice(self) -> list[str]:
        return list(advice.on(self.native, self._blueprint.fp32_buffers))

    def read_master(self, name: str) -> torch.Tensor:
        parameter = self.weights.tensor(name)
        try:
            weight = self.layout().weight_of(parameter)
        except UnknownLayout:
            master = safe_get_full_fp32_param(parameter)
            if master is not None:
                return master.detach().to("cpu", torch.float32, copy=True)
            if parameter.requires_grad and parameter.dtype != torch.float32:
                raise
            weight = None
        return self.layout().read_master(weight) if weight and weight.optimized else self.weights.read(name)

    def write_weight(self, name: str, value: torch.Tensor) -> None:
        parameter = self.weights.tensor(name)
        self.weights.write(name, value)
        try:
            if weight := self.layout().weight_of(parameter):
                self.layout().write_master(weight, value)
        except UnknownLayout:
            if self.optimizer is not None and parameter.requires_grad:
                safe_set_full_fp32_param(parameter, value.to(self.device, torch.float32))

    def tell(self, events: StepEvents, patches: Patches) -> None:
        in_step = stepped = False

        def backward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            share = self.native.gradient_accumulation_steps() if kwargs.get("scale_wrt_gas", True) else 1
            with events.in_backward(args[0] if args else kwargs.get("loss"), share):
                return original(*args, **kwargs)

        def model_step(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
            nonlocal stepped
            events.step_starts()
            with gathers_in_order():
                original(*args, **kwargs)
            stepped = in_step
            if not in_step:  # a pipeline engine has no `step`
                events.step_ends()

        def step(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            nonlocal in_step, stepped
            in_step, stepped = True, False
            try:
                result = original(*args, **kwargs)
            finally:
                in_step = False
            if stepped:
                events.step_ends()
            return result

        for name, wrapper in (("backward", backward), ("step", step), ("_take_model_step", model_step)):
            patches.wrap_method(self.native, name, wrapper)

    def excuses_edit(self, function: str, arguments: dict[str, Any]) -> bool:
        # Under ZeRO the module's weights have no gradient by now, and clipping them does nothing.
        return not function.startswith("safe_") and all(each.grad is None for each in self.module.parameters())

    def compile(self, backend: str) -> None:
        self.native.compile(backend=backend)

    def backward(self, loss: torch.Tensor) -> None:
        self.native.backward(loss)

    def step(self) -> None:
        with gathers_in_order():
            self.native.step()

    def destroy(self) -> None:
        if not self._destroyed:
            self._destroyed = True
            self.native.destroy()
            release(self.native)
