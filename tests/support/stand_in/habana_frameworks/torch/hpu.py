"""`torch.hpu`. Each process has one device of its own, with STAND_IN_BYTES of memory."""

import contextlib
import ctypes
import os
import sys

import torch

from .library import library

_native = ctypes.CDLL(library())
allocated, peak, capacity, waits = (
    ctypes.c_int64.in_dll(_native, name) for name in ("allocated", "peak", "capacity", "waits")
)
capacity.value = int(os.environ.get("STAND_IN_BYTES", 16 << 30))

# Devices


def is_available():
    return True


is_initialized = is_bf16_supported = is_available
_initialized = True  # without it, activation checkpointing keeps no state of its generator


def _is_in_bad_fork():
    return False


def _lazy_init():
    pass


def device_count():
    return len(os.environ.get("HABANA_VISIBLE_MODULES", "0").split(","))


def current_device():
    return 0


def set_device(device):
    assert not isinstance(device, int) or device in range(device_count())


def device(device):
    return contextlib.nullcontext()


def get_device_name(device=None):
    return "stand-in"


def get_amp_supported_dtype():
    return [torch.bfloat16, torch.float16]


# Streams. Every kernel has ended when its call returns, so these only count.


def synchronize(device=None):
    waits.value += 1


class Event(torch.Event):
    def __new__(cls, **options):
        return super().__new__(cls, "hpu")

    def __init__(self, **options):
        pass

    def query(self):
        return True

    def elapsed_time(self, other):
        return 1.0

    def record(self, stream=None):
        pass

    wait = record

    def synchronize(self):
        synchronize()


def Stream(device=None, **options):
    return torch.Stream("hpu")


current_stream = default_stream = Stream
stream = device

# Memory


def memory_allocated(device=None):
    return allocated.value


def max_memory_allocated(device=None):
    return peak.value


def reset_peak_memory_stats(device=None):
    peak.value = allocated.value


def memory_stats(device=None):
    return {"Limit": capacity.value, "InUse": allocated.value, "MaxInUse": peak.value}


def mem_get_info(device=None):
    return capacity.value - allocated.value, capacity.value


def empty_cache():
    pass


memory_reserved = memory_cached = memory_allocated
max_memory_reserved = max_memory_cached = max_memory_allocated
reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats

# Random numbers

random = sys.modules[__name__]
_generator = torch.ops.stand_in.default_generator()
default_generators = [_generator]
manual_seed = manual_seed_all = _generator.manual_seed
initial_seed = _generator.initial_seed


def get_rng_state(device=None):
    return _generator.get_state()


def set_rng_state(state, device=None):
    _generator.set_state(state)


def get_rng_state_all():
    return [get_rng_state()]


def set_rng_state_all(states):
    set_rng_state(states[0])
