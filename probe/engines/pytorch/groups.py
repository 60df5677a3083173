"""Starts the ranks' process group, as a script without DeepSpeed would, and asks whether they have one model."""

from __future__ import annotations

import datetime
import importlib
import itertools
import os

from torch import distributed

from ... import device

BACKENDS = {"cpu": "gloo", "cuda": "nccl", "xpu": "xccl", "hpu": "hccl"}
# Importing it registers the backend.
PROVIDERS = {"hccl": "habana_frameworks.torch.distributed.hccl", "ccl": "oneccl_bindings_for_pytorch"}
# How long the ranks wait for each other at their first forward pass.
PATIENCE = datetime.timedelta(seconds=60)
_meetings = itertools.count()


def backend() -> str:
    """The one for the cell's device. It is registered once this returns."""
    name = BACKENDS[device.kind()]
    if name == "xccl" and not getattr(distributed, "is_xccl_available", bool)():
        name = "ccl"
    if name in PROVIDERS:
        importlib.import_module(PROVIDERS[name])
    return name


def start_ranks() -> None:
    if not distributed.is_initialized():
        device.set_current(int(os.environ["LOCAL_RANK"]))
        distributed.init_process_group(backend())


def all_begin_with(model: str) -> bool:
    """Not by a collective: in a pipeline of the script's own, the next rank waits for this one's output."""
    if not distributed.is_initialized():
        return True
    store = distributed.PrefixStore(f"zeromatrix{next(_meetings)}", distributed.distributed_c10d._get_default_store())
    keys = [str(rank) for rank in range(distributed.get_world_size())]
    store.set(keys[distributed.get_rank()], model)
    try:
        store.wait(keys, PATIENCE)
        answer = str(all(store.get(key).decode() == model for key in keys))
    except RuntimeError:
        answer = str(False)
    return store.compare_set("answer", "", answer).decode() == str(True)  # the first one counts for all
