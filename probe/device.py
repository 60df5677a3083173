"""The cell's device, through torch's own module for it: `torch.cuda`, `torch.xpu`, `torch.hpu` or another's."""

from __future__ import annotations

import resource
import sys
from typing import Any

_kind = "cpu"
_of_the_engine: Any = None
# The allocator's peak in each period between two resets of its counter.
_peaks: list[int] = []


def select(device_type: str) -> None:
    global _kind
    _kind = device_type


def hide(device_type: str) -> None:
    """Libraries ask these two, and then train on the CPU."""
    if module := getattr(_torch(), device_type, None):
        module.is_available, module.device_count = lambda: False, lambda: 0


def kind() -> str:
    return _kind


def is_cpu() -> bool:
    return _kind == "cpu"


def _torch() -> Any:
    """This file is imported before the stack, whose own import error must come first."""
    return sys.modules["torch"]


def _module() -> Any:
    return getattr(_torch(), _kind)


def count() -> int:
    module = getattr(_torch(), _kind, None)
    return module.device_count() if module and module.is_available() else 0


def current() -> Any:
    if is_cpu():
        return _torch().device("cpu")
    return _of_the_engine or _torch().device(_kind, _module().current_device())


def follow(place: Any) -> None:
    """A script may move its model to its rank's device and never make that the current one."""
    global _of_the_engine
    if place.type == _kind and place.index is not None:
        _of_the_engine = place


def set_current(index: int) -> None:
    if not is_cpu():
        _module().set_device(index)


def _of_generator(name: str) -> Any:
    """Gaudi has these only in its `random` module."""
    return getattr(_module(), name, None) or getattr(_module().random, name)


def seed(value: int) -> None:
    """Seeds the device's generators, and leaves the CPU's alone."""
    if not is_cpu():
        _of_generator("manual_seed_all")(value)


def generator_state() -> Any:
    return _torch().get_rng_state() if is_cpu() else _of_generator("get_rng_state")()


def set_generator_state(state: Any) -> None:
    (_torch().set_rng_state if is_cpu() else _of_generator("set_rng_state"))(state)


def _asked(question: str) -> Any:
    """Of the engine's device. Not every torch lets the call name one, so only where that isn't the current one."""
    is_elsewhere = _of_the_engine is not None and _of_the_engine.index != _module().current_device()
    ask = getattr(_module(), question)
    return ask(_of_the_engine) if is_elsewhere else ask()


def memory_held() -> int:
    """The bytes in tensors on an accelerator."""
    return int(_asked("memory_allocated"))


def start_period() -> int:
    """Resets an accelerator's peak counter, and gives the number of the period that begins."""
    _peaks.append(int(_asked("max_memory_allocated")))
    _asked("reset_peak_memory_stats")
    return len(_peaks)


def memory_peak(since_period: int = 0) -> int:
    """The most bytes in tensors on an accelerator; on a CPU, the process's highest resident size."""
    if is_cpu():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    return max([*_peaks[since_period:], int(_asked("max_memory_allocated"))])
