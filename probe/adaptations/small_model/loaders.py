"""Notices each model of transformers or diffusers that a script is about to load, or to build from a config."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Callable

from ...base.patching import when_imported, wrap, wrap_class_method
from . import configs
from .sources import Source

TRANSFORMERS, DIFFUSERS = "transformers", "diffusers"
_nesting = 0


@dataclass(frozen=True)
class Wanted:
    """A model that a script asks for.

    Attributes:
        kind: Its class, or the nearest that another process can import.
        values: Its config, with the script's own changes.
        config: transformers' object for those values.
        source: Where it is loaded from, if it is.
    """

    library: str
    kind: Any
    values: dict[str, Any]
    config: Any = None
    source: Source | None = None

    @property
    def name(self) -> str:
        return self.source.name if self.source else str(self.kind.__name__)


# It gets the model, the call that loads it from a place, and that call's options.
Load = Callable[[Wanted, Callable[..., Any], "dict[str, Any]"], Any]
# It gives the changes to the model's config.
Build = Callable[[Wanted], "dict[str, Any]"]


def follow(load: Load, build: Build) -> None:
    def transformers(module: Any) -> None:
        wrap_class_method(module.PreTrainedModel, "from_pretrained", functools.partial(_loading, TRANSFORMERS, load))
        wrap(module.PreTrainedModel, "__init__", functools.partial(_building, build))

    def diffusers(module: Any) -> None:
        wrap_class_method(module.ModelMixin, "from_pretrained", functools.partial(_loading, DIFFUSERS, load))

    def diffusers_configs(module: Any) -> None:
        wrap_class_method(module.ConfigMixin, "from_config", functools.partial(_building_from_values, build))

    when_imported("transformers.modeling_utils", transformers)
    when_imported("diffusers.models.modeling_utils", diffusers)
    when_imported("diffusers.configuration_utils", diffusers_configs)


@contextlib.contextmanager
def inside_a_loader() -> Iterator[None]:
    """A loader builds its model too."""
    global _nesting
    _nesting += 1
    try:
        yield
    finally:
        _nesting -= 1


def _importable(kind: Any) -> Any:
    """None for a model whose layers the script has written itself."""
    nearest = next(base for base in kind.__mro__ if base.__module__ != "__main__" and "<" not in base.__qualname__)
    is_abstract = nearest.__name__.endswith(("PreTrainedModel", "ModelMixin"))
    return None if is_abstract else nearest


def _loading(library: str, load: Load, original: Any, kind: Any, /, *args: Any, **options: Any) -> Any:
    place, *rest = args or [options.pop("pretrained_model_name_or_path", None)]

    def call(place: Any, **options: Any) -> Any:
        with inside_a_loader():
            return original(kind, place, *rest, **options)

    wanted = _to_be_loaded(library, kind, Source.of_a_call(place, options), options) if place else None
    return load(wanted, call, options) if wanted else call(place, **options)


def _to_be_loaded(library: str, kind: Any, source: Source, options: dict[str, Any]) -> Wanted | None:
    text = source.config_text
    has_config = library == DIFFUSERS or kind.config_class is not None
    if not (text and has_config and (importable := _importable(kind))) or configs.MARK in text:
        return None
    if library == DIFFUSERS:
        return Wanted(library, importable, json.loads(text), source=source)
    config: Any = options.get("config")
    if not hasattr(config, "to_dict"):
        config = kind.config_class.from_pretrained(source.place, subfolder=source.subfolder, **source.options)
        config.update({name: value for name, value in options.items() if type(value) is int and hasattr(config, name)})
    return Wanted(library, importable, config.to_dict(), config, source)


def _building(build: Build, original: Any, model: Any, /, config: Any, *args: Any, **kwargs: Any) -> None:
    """A model reads its config only after this call. Its parts come here too, with configs that are marked by then."""
    is_new = hasattr(config, "to_dict") and not (_nesting or getattr(config, configs.MARK, False))
    kind = _importable(type(model))
    if is_new and kind and (changes := build(Wanted(TRANSFORMERS, kind, config.to_dict(), config))):
        configs.change(config, changes)
    original(model, config, *args, **kwargs)


def _building_from_values(
    build: Build, original: Any, kind: Any, /, config: Any = None, *args: Any, **kwargs: Any
) -> Any:
    is_model = hasattr(kind, "parameters") and isinstance(config, dict) and configs.MARK not in config
    if is_model and not _nesting and (importable := _importable(kind)):
        config = {**config, **build(Wanted(DIFFUSERS, importable, dict(config)))}
    return original(kind, config, *args, **kwargs)


def name_after(model: Any, place: str) -> None:
    if hasattr(model, "register_to_config"):
        model.register_to_config(_name_or_path=place)
    else:
        model.name_or_path = model.config._name_or_path = place
