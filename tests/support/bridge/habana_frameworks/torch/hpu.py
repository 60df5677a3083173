"""What DeepSpeed's HPU accelerator asks of the bridge."""

import contextlib
import os

import torch

random = torch.random
random.manual_seed_all = lambda seed: None
manual_seed_all = random.manual_seed_all


class Event:
    def __init__(self, **options):
        pass

    def query(self):
        return True

    def elapsed_time(self, other):
        return 1.0

    def record(self, *stream):
        pass

    synchronize = wait = record


class Stream:
    def wait_stream(self, *other):
        pass

    wait_event = synchronize = wait_stream


def device_count():
    return len(os.environ["HABANA_VISIBLE_MODULES"].split(","))


def set_device(device):
    assert isinstance(device, torch.device) or device in range(device_count())


def is_available():
    return True


def current_device():
    return 0


def stream(which):
    return contextlib.nullcontext()


def memory_stats(device=None):
    return {"Limit": 96 << 30}


def memory_allocated(device=None):
    return 1 << 20


def synchronize(device=None):
    pass


def _is_in_bad_fork():
    return False


current_stream = default_stream = Stream
max_memory_allocated = memory_reserved = max_memory_reserved = memory_cached = max_memory_cached = memory_allocated
reset_max_memory_allocated = reset_peak_memory_stats = synchronize
