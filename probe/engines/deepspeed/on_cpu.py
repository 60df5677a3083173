"""Where DeepSpeed behaves otherwise on a CPU than on the devices that people train on."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any, Callable

from ... import device
from ...base.patching import wrap


def without_shared_memory_op() -> None:
    """On CPU this op takes a minute to build and leaves 66 MiB in /dev/shm; gloo does without it."""
    wrap(importlib.import_module("deepspeed.comm.torch"), "build_shm_op", lambda build: None)


@contextlib.contextmanager
def gathers_in_order() -> Iterator[None]:
    """Many releases wait only for the last of several gathers. A device's stream keeps their order, and gloo doesn't.

    It must not stand around a forward pass, where Dynamo would trace it.
    """
    import deepspeed

    backend = deepspeed.comm.comm.cdb

    def waited_for(gather: Any, *args: Any, **kwargs: Any) -> Any:
        handle = gather(*args, **kwargs)
        if handle is not None:
            handle.wait()
        return handle

    if not device.is_cpu() or backend is None or "all_gather_into_tensor" in vars(backend):
        yield
        return
    wrap(backend, "all_gather_into_tensor", waited_for)
    try:
        yield
    finally:
        vars(backend).pop("all_gather_into_tensor", None)


def remark_on_gathers(ranks: int, remark: Callable[[str], None]) -> None:
    if device.is_cpu() and ranks > 1:
        remark("DeepSpeed's gathers, which can race on a CPU, were put in order")


def allow_fp16(remark: Callable[[str], None]) -> None:
    """DeepSpeed refuses it where the processor has no instructions for it, though torch then only runs slower."""
    import deepspeed

    accelerator = deepspeed.get_accelerator()
    if accelerator._name != "cpu" or accelerator.is_fp16_supported():
        return

    def starting(start: Any, engine: Any, /, *args: Any, **kwargs: Any) -> None:
        start(engine, *args, **kwargs)
        if engine.fp16_enabled():
            remark("DeepSpeed's refusal of fp16 on this CPU was lifted")

    accelerator.is_fp16_supported = lambda: True
    wrap(deepspeed.DeepSpeedEngine, "__init__", starting)


def allow_autotp() -> None:
    """Older releases put AutoTP's test of its inputs on `current_device()`, which on a CPU is a rank's number."""
    import deepspeed

    def starting(start: Any, engine: Any, /, *args: Any, **kwargs: Any) -> None:
        start(engine, *args, **kwargs)
        if getattr(engine, "autotp_size", int)() > 1:
            deepspeed.get_accelerator().current_device = lambda: "cpu"

    if device.is_cpu():
        wrap(deepspeed.DeepSpeedEngine, "__init__", starting)
