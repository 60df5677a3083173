"""Starts the ranks' process group, as a script without DeepSpeed would."""

from __future__ import annotations

import importlib
import os

from torch import distributed

from ... import device

BACKENDS = {"cpu": "gloo", "cuda": "nccl", "xpu": "xccl", "hpu": "hccl"}
# Importing it registers the backend.
PROVIDERS = {"hccl": "habana_frameworks.torch.distributed.hccl", "ccl": "oneccl_bindings_for_pytorch"}


def start_ranks() -> None:
    if distributed.is_initialized():
        return
    backend = BACKENDS[device.kind()]
    if backend == "xccl" and not getattr(distributed, "is_xccl_available", bool)():
        backend = "ccl"
    if backend in PROVIDERS:
        importlib.import_module(PROVIDERS[backend])
    device.set_current(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group(backend)
