"""The options with which a script asks a library for CUDA."""

from __future__ import annotations

import functools
from typing import Any

from ... import device
from ...base.models import PRETRAINED_CLASSES
from ...base.patching import when_imported, wrap, wrap_class_method
from .places import here, translate

LIGHTNING = {"lightning.pytorch": "Trainer", "pytorch_lightning": "Trainer", "lightning.fabric": "Fabric"}


def translate_options() -> None:
    for module, name in PRETRAINED_CLASSES.items():
        when_imported(module, functools.partial(_follow_loader, name))
    for module, name in LIGHTNING.items():
        when_imported(module, functools.partial(_follow_lightning, name))
    when_imported("transformers.training_args", _follow_trainer)
    when_imported(
        "torchtitan.distributed.cuda_graph", lambda module: setattr(module, "cuda_graphs_supported", lambda: False)
    )
    when_imported(  # its earlier releases
        "torchtitan.distributed.cudagraph", lambda module: setattr(module, "wrap_with_cuda_graph", lambda step: step)
    )
    when_imported("safetensors.torch", lambda module: translate(module, "load_file", "device", 1, _named))
    when_imported("safetensors", lambda module: translate(module, "safe_open", "device", 2, _named))


def _named(place: Any) -> str:
    return str(here(place))


def _follow_loader(name: str, module: Any) -> None:
    def loading(load: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device_map") not in (None, "cpu", "meta"):  # a rank has one device to spread it over
            kwargs |= {"device_map": {"": device.kind()}, "max_memory": None}
        return load(*args, **kwargs)

    wrap_class_method(getattr(module, name), "from_pretrained", loading)


def _follow_lightning(name: str, module: Any) -> None:
    def accelerator(named: Any) -> Any:
        return device.kind() if named in ("gpu", "cuda") else named

    translate(getattr(module, name), "__init__", "accelerator", convert=accelerator)


def _follow_trainer(module: Any) -> None:
    def checking(check: Any, arguments: Any, /, *args: Any, **kwargs: Any) -> None:
        arguments.tf32 = None
        if arguments.ddp_backend == "nccl":
            arguments.ddp_backend = None
        check(arguments, *args, **kwargs)

    wrap(module.TrainingArguments, "__post_init__", checking)
