"""What `torch.cuda` and `torch.accelerator` tell the script: it has a GPU for each rank, as good as an A100."""

from __future__ import annotations

import contextlib
import os
import time
from collections import defaultdict
from types import SimpleNamespace
from typing import Any, Callable

import torch

from ... import device
from ..callers import called_by_the_script, for_the_script

# A library may look its peak speed up by the name.
NAME, CAPABILITY, MEMORY = "NVIDIA A100-SXM4-80GB", (8, 0), 80 << 30
PROPERTIES = SimpleNamespace(
    name=NAME, major=CAPABILITY[0], minor=CAPABILITY[1], total_memory=MEMORY, multi_processor_count=108, uuid="0"
)
# The probe reads the device's peak memory, so the script doesn't reset it.
WITHOUT_EFFECT = (
    *("set_device", "set_device_index", "set_device_idx", "init", "ipc_collect", "set_per_process_memory_fraction"),
    *("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"),
    *("reset_accumulated_memory_stats", "set_sync_debug_mode"),
)
MEMORY_FIGURES = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")


class Event:
    """On a CPU, all work has ended when its call returns."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self._recorded = time.perf_counter()

    def record(self, stream: Any = None) -> None:
        self._recorded = time.perf_counter()

    def elapsed_time(self, later: Event) -> float:
        return (later._recorded - self._recorded) * 1000

    def query(self) -> bool:
        return True

    def wait(self, *_: Any) -> None:
        pass

    synchronize = wait


class Stream(contextlib.nullcontext):  # type: ignore[type-arg]
    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__(self)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    def synchronize(self, *_: Any) -> None:
        pass

    wait_stream = wait_event = synchronize


def _always(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


def _nothing_around(*_: Any, **__: Any) -> Any:
    return contextlib.nullcontext()


def _refuse_a_graph(*_: Any, **__: Any) -> None:
    raise RuntimeError("Cannot initialize CUDA graphs on this device; pass the script its option that turns them off")


def _answers(count: int) -> dict[str, Callable[..., Any]]:
    rank = _always(int(os.environ.get("LOCAL_RANK", "0")))
    return {
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported", "is_tf32_supported"), _always(True)),
        **dict.fromkeys(("current_device", "current_device_index", "current_device_idx"), rank),
        **dict.fromkeys(WITHOUT_EFFECT, _always(None)),
        **dict.fromkeys(("utilization", "memory_usage"), _always(0)),
        "device_count": _always(count),
        "can_device_access_peer": _always(True),
        "current_accelerator": _always(torch.device("cuda")),
        "get_device_name": _always(NAME),
        "get_device_capability": _always(CAPABILITY),
        "get_device_properties": _always(PROPERTIES),
        "mem_get_info": _always((MEMORY, MEMORY)),
        "memory_stats": lambda *_, **__: defaultdict(int),
        "memory_summary": _always(""),
        "is_current_stream_capturing": _always(False),
        "make_graphed_callables": lambda callables, *_, **__: callables,
        "CUDAGraph": _refuse_a_graph,
        "get_rng_state": lambda *_, **__: device.generator_state(),
        "set_rng_state": lambda state, *_, **__: device.set_generator_state(state),
        "get_rng_state_all": lambda: [device.generator_state()] * count,
        "set_rng_state_all": lambda states: device.set_generator_state(states[0]),
        **dict.fromkeys(("manual_seed", "manual_seed_all"), device.seed),
        **_of_the_device(),
    }


def _of_the_device() -> dict[str, Callable[..., Any]]:
    """Those that an accelerator really does."""
    if device.is_cpu():
        return {
            **dict.fromkeys(("synchronize", "empty_cache", "set_stream"), _always(None)),
            **dict.fromkeys(MEMORY_FIGURES, _always(0)),
            **dict.fromkeys(("current_stream", "default_stream", "Stream"), Stream),
            "stream": _nothing_around,
            "Event": Event,
        }
    module = getattr(torch, device.kind())

    def of_the_current_device(name: str) -> Callable[..., Any]:
        return lambda *_, **__: getattr(module, name)()

    without_arguments = ("synchronize", "empty_cache", *MEMORY_FIGURES, "current_stream", "default_stream", "Stream")
    return {
        **{name: of_the_current_device(name) for name in without_arguments},
        **{name: getattr(module, name) for name in ("stream", "set_stream") if hasattr(module, name)},
        "Event": lambda enable_timing=False, *_, **__: module.Event(enable_timing=enable_timing),
    }


def _made_for_the_script(kind: Any, make: Callable[..., Any]) -> None:
    """The class itself stays, as libraries name it in annotations and in isinstance()."""
    truth = kind.__new__

    def new(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if called_by_the_script():
            return make(*args, **kwargs)
        return truth(cls) if truth is object.__new__ else truth(cls, *args, **kwargs)

    kind.__new__ = new


def answer(count: int) -> None:
    answers = {**_answers(count), "device": _nothing_around, "device_index": _nothing_around}
    for module in filter(None, (torch.cuda, getattr(torch, "accelerator", None))):
        for name, call in answers.items():
            if isinstance(kind := getattr(module, name, None), type):
                _made_for_the_script(kind, call)
            else:
                for_the_script(module, name, call)
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        setattr(torch.cuda.nvtx, name, _always(0))
    for_the_script(torch.backends.cudnn, "is_available", _always(True))
    for_the_script(torch.backends.cuda, "is_built", _always(True))
    for_the_script(torch._utils, "_get_available_device_type", _always("cuda"))
