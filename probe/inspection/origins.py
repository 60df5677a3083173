"""Tells the weights that a script has loaded from those that it has only initialized."""

from __future__ import annotations

import contextlib
import copy
import functools
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import Module

from ..base.models import PRETRAINED_CLASSES
from ..base.patching import when_imported, wrap, wrap_class_method, wrap_required

# Attributes, as a copy of a module must keep them: the names of its own loaded weights, and how it was loaded.
LOADED, SOURCE = "_zeromatrix_loaded", "_zeromatrix_source"
# Options of `from_pretrained` that say how this process holds the model, and not which model it is; and secrets.
NOT_OF_THE_SOURCE = re.compile(
    "device|dtype|attn|flash|offload|memory|mem_usage|tp_|distributed|kernel|token$|info|state"
)


class Origins:
    """Make it before the script builds its model."""

    def __init__(self) -> None:
        self._has_read_weights = self._has_seen_a_load = False
        # Set once the training has begun. What is read after that is no start of it.
        self.is_closed = False
        wrap_required(Module, "_load_from_state_dict", self._loading_state)
        wrap(torch, "load", self._reading)
        when_imported("safetensors.torch", lambda module: wrap(module, "load_file", self._reading))
        wrap_class_method(torch.nn.Embedding, "from_pretrained", self._loading_table)
        for module, name in PRETRAINED_CLASSES.items():
            when_imported(module, functools.partial(self._follow_library, name))

    def is_fresh(self, owner: Module, name: str) -> bool:
        """A script that has read weights and loaded none may have copied them by hand, and then nothing is known."""
        is_unknown = self._has_read_weights and not self._has_seen_a_load
        return not is_unknown and name not in vars(owner).get(LOADED, ())

    def _mark(self, model: Module, missing: Any = ()) -> None:
        self._has_seen_a_load = True
        for prefix, module in model.named_modules():
            names = [name for name in module._parameters if f"{prefix}.{name}".lstrip(".") not in missing]
            vars(module)[LOADED] = frozenset(names)

    def _loading_state(self, load: Any, module: Module, state: Any, prefix: str, /, *args: Any, **kwargs: Any) -> None:
        names = {name for name in module._parameters if prefix + name in state}
        vars(module)[LOADED] = frozenset(names | vars(module).get(LOADED, frozenset()))
        self._has_seen_a_load |= bool(names)
        load(module, state, prefix, *args, **kwargs)

    def _reading(self, read: Any, /, *args: Any, **kwargs: Any) -> Any:
        content = read(*args, **kwargs)
        if isinstance(content, Module):
            self._mark(content)
        elif not self.is_closed:
            self._has_read_weights |= _has_weights(content)
        return content

    def _follow_library(self, name: str, module: Any) -> None:
        with contextlib.suppress(AttributeError, KeyError):  # without it, their files count as read by hand
            wrap_class_method(getattr(module, name), "from_pretrained", self._loading_pretrained)

    def _loading_table(self, load: Any, /, *args: Any, **kwargs: Any) -> Any:
        table = load(*args, **kwargs)
        self._mark(table)
        return table

    def _loading_pretrained(self, load: Any, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        options = {name: value for name, value in kwargs.items() if not NOT_OF_THE_SOURCE.search(name)}
        if "config" in options:  # the script may go on to change it
            options["config"] = copy.deepcopy(options["config"])
        loaded = load(kind, *args, **{**kwargs, "output_loading_info": True})
        model, report = loaded if isinstance(loaded, tuple) else (loaded, {})
        resized = [entry if isinstance(entry, str) else entry[0] for entry in report.get("mismatched_keys", ())]
        self._mark(model, {*report.get("missing_keys", ()), *resized})
        if place := args[0] if args else options.pop("pretrained_model_name_or_path", None):
            setattr(model, SOURCE, (str(place), options))
        return loaded if kwargs.get("output_loading_info") else model


def _has_weights(content: Any) -> bool:
    if not isinstance(content, Mapping):
        return False
    return any(str(key).endswith("weight") or _has_weights(value) for key, value in content.items())
