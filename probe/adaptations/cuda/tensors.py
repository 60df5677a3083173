"""Making, moving and loading tensors."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch
from torch.utils import _device

from ... import device
from ...base.patching import wrap
from ..callers import called_by_the_script, is_the_scripts
from .places import here, is_cuda, translate, translating

LIKE_ANOTHER = ("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like")
NEW = ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor")
LEGACY_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
CUDA = torch.device("cuda", 0)


def translate_tensors() -> None:
    # The set is cached, and torch's default device must find the originals in it.
    makers = [maker for maker in _device._device_constructors() if vars(torch).get(maker.__name__) is maker]
    for name in (*(maker.__name__ for maker in makers), *LIKE_ANOTHER, "normal"):
        _translate_maker(name)
    for name in NEW:
        translate(torch.Tensor, name, "device")
    translate(torch.Tensor, "to", "device", 1)
    translate(torch.nn.Module, "to", "device", 1)
    translate(_device.DeviceContext, "__init__", "device", 1)
    translate(torch, "load", "map_location", 1, _of_a_file)
    translate(torch.jit, "load", "map_location", 1)
    # Before its own, which is for tensors that were saved on a GPU.
    torch.serialization.register_package(19, lambda _: None, _restored)
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor.to(device.kind())
    torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor
    if device.is_cpu():
        torch.Tensor.record_stream = lambda tensor, stream: None
    _translate_generators()
    _translate_legacy_types()


def _translate_maker(name: str) -> None:
    original = getattr(torch, name)
    maker = translating(translating(original, "pin_memory", convert=lambda _: False), "device")
    maker.__qualname__ = name  # for pickle
    setattr(torch, name, maker)
    importlib.import_module("torch.jit._builtins")._register_builtin(maker, f"aten::{name}")


def _of_a_file(location: Any) -> Any:
    return {saved: here(wanted) for saved, wanted in location.items()} if isinstance(location, dict) else here(location)


def _restored(storage: Any, location: str) -> Any:
    return torch.serialization.default_restore_location(storage, device.kind()) if is_cuda(location) else None


def _translate_generators() -> None:
    original = torch.Generator

    class LikeTheOriginal(type):
        def __call__(cls, device: Any = "cpu") -> Any:
            return original(here(device))

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, original)

        def __getattr__(cls, name: str) -> Any:
            return getattr(original, name)

    torch.Generator = LikeTheOriginal("Generator", (), {"__module__": "torch"})


class _LegacyType:
    """Such as torch.cuda.FloatTensor."""

    def __init__(self, on_the_host: Any) -> None:
        self.on_the_host, self.dtype = on_the_host, on_the_host.dtype

    def __call__(self, *args: Any, device: Any = None) -> Any:
        return self.on_the_host(*args).cuda()

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, torch.Tensor) and instance.dtype == self.dtype


def _translate_legacy_types() -> None:
    types = {f"torch.cuda.{name}Tensor": _LegacyType(getattr(torch, f"{name}Tensor")) for name in LEGACY_TYPES}
    for name, legacy in types.items():
        setattr(torch.cuda, name.rpartition(".")[2], legacy)

    def casting(cast: Any, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        wanted = types.get(args[0], args[0]) if args else None
        return (
            tensor.to(device.kind(), wanted.dtype) if isinstance(wanted, _LegacyType) else cast(tensor, *args, **kwargs)
        )

    def setting_default(set_default: Any, wanted: Any) -> None:
        if isinstance(legacy := types.get(wanted, wanted), _LegacyType):
            torch.set_default_dtype(legacy.dtype)
            torch.set_default_device(device.kind())
        else:
            set_default(wanted)

    wrap(torch.Tensor, "type", casting)
    wrap(torch, "set_default_tensor_type", setting_default)


def claim_cuda() -> None:
    """A tensor tells the script that it is on CUDA, so that the script takes the branches that it takes there."""
    true_device, kind = torch._C.TensorBase.device.__get__, device.kind()

    def claimed_device(tensor: torch.Tensor) -> Any:
        place = true_device(tensor)
        return CUDA if called_by_the_script() and place.type == kind else place

    def claimed_is_cuda(tensor: torch.Tensor) -> bool:
        return called_by_the_script() and true_device(tensor).type == kind

    def copied(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        """From a GPU it is a copy, which the script may change or keep as it is now."""
        on_the_host = torch._C.TensorBase.cpu(tensor, *args, **kwargs)
        return on_the_host.clone() if on_the_host is tensor and called_by_the_script() else on_the_host

    claims = {"device": property(claimed_device), "is_cuda": property(claimed_is_cuda), "cpu": copied}
    for name, claim in claims.items():
        setattr(torch.Tensor, name, claim)

    def compiling(compile: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Compiled code sees the true device, so from here on all code does."""
        target = getattr(args[0], "__self__", args[0]) if args else kwargs.get("model")
        code = getattr(target, "__code__", None)
        if isinstance(target, torch.nn.Module) or (code and is_the_scripts(code.co_filename)):
            while claims:
                delattr(torch.Tensor, claims.popitem()[0])
        if target is None:  # a decorator with options
            return functools.partial(compiling, compile, **kwargs)
        return compile(*args, **kwargs)

    wrap(torch, "compile", compiling)
