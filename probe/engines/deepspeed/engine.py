"""A DeepSpeedEngine behind the protocol.

Frameworks differ in who calls `backward` and `step` and how often, but every one comes to `_take_model_step` once for
each optimizer step.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, Callable

import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad

from zeromatrix.protocol.stages import Stage

from ...base.patching import Patches
from ...base.untraced import always_run
from ...tensors import ranks
from ..layout import HasLayout, Layout, UnknownLayout
from ..protocol import Arithmetic, Checkpoints, Exposed, StepEvents
from ..weights import NamedWeights
from . import advice, ulysses
from .blueprint import Blueprint
from .checkpoints import ZeroCheckpoints
from .layout import layout_of
from .on_cpu import gathers_in_order
from .releasing import release
from .settings import loss_scale, settings_of
from .splits import mesh_of
from .weights import ZeroWeights


class ZeroEngine(HasLayout):
    def __init__(self, native: Any, blueprint: Blueprint) -> None:
        self.native, self.module, self.device = native, native.module, native.device
        # A pipeline's engine is never called itself.
        self.entry, self.mesh = native.module if native.pipeline_parallelism else native, mesh_of(native)
        self.optimizer = getattr(native, "basic_optimizer", None)
        self.stage: Stage = int(native.zero_optimization_stage())
        self.weights: NamedWeights = ZeroWeights(native.module, blueprint.is_split)
        self.checkpoints: Checkpoints = ZeroCheckpoints(native, self.mesh, self._started_anew)
        self._blueprint = blueprint
        if blueprint.completes_mpu:
            setattr(native.mpu, ulysses.MISSING, lambda: 0)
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

    def _find_layout(self) -> Layout:
        return layout_of(self.native, self.mesh, self._blueprint.given_to_optimizer())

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
        stretches = float(ranks.count(self.mesh.sequence))
        return Arithmetic(
            accumulation,
            scale,
            scale * accumulation,
            native.skipped_steps,
            native.gradient_clipping(),
            self._eps,
            "compiled autograd would trace zeromatrix's hooks" if traced else "",
            "ZeRO++ rounds the gradients to 4 bits on purpose" if quantized else "",
            # It adds up the gradients of a sequence's stretches, but ZeRO-3 long took their mean.
            tuple({stretches, 1.0}) if self.stage == 3 else (stretches,),
            changes_gradients_in_step=True,
        )

    def settings(self) -> dict[str, str]:
        return settings_of(self.native)

    def advice(self) -> list[str]:
        return [
            *advice.on(self.native, self._blueprint.fp32_buffers),
            *([ulysses.ADVICE] if self._blueprint.completes_mpu else []),
        ]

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
        weight = self.layout().weight_of(parameter)
        self.weights.write(name, weight.part_of(value) if weight else value)
        if weight:
            self.layout().write_master(weight, value)

    def tell(self, events: StepEvents, patches: Patches) -> None:
        in_step = stepped = False

        def backward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            share = self.native.gradient_accumulation_steps() if kwargs.get("scale_wrt_gas", True) else 1
            with events.in_backward(args[0] if args else kwargs.get("loss"), share):
                return original(*args, **kwargs)

        def model_step(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
            nonlocal stepped
            if self.native.pipeline_parallelism:  # only its last stage has a loss
                total = self.native.total_loss
                events.loss_is(total / self.native.micro_batches if torch.is_tensor(total) else None)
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
            patches.wrap_method(self.native, name, always_run(wrapper))

    def exposed_gradients(self, *, gathers: bool = False) -> list[Exposed] | None:
        if self.mesh.degrees or (self.stage != 0 and not gathers):
            return None
        if not (gathers or self.native.is_gradient_accumulation_boundary()):
            return None
        read = safe_get_full_grad if self.stage else operator.attrgetter("grad")
        gradients = [(weight, read(weight.parameter)) for weight in self.layout().optimized]
        return [Exposed(weight, 0, gradient) for weight, gradient in gradients if gradient is not None]

    def note_clipping(self, arguments: dict[str, Any], result: Any) -> None:
        """Under ZeRO the module's weights have no gradient by now. At stage 0 it is an edit like any other."""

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
