"""The models that are alive in this process."""

from __future__ import annotations

import sys

from torch.nn import Module

from .objects import live_objects

# The classes that have `from_pretrained`, by their modules.
PRETRAINED_CLASSES = {"transformers.modeling_utils": "PreTrainedModel", "diffusers.models.modeling_utils": "ModelMixin"}


def outermost_modules() -> list[Module]:
    modules = [module for module in live_objects(lambda kind: issubclass(kind, Module)) if "_modules" in vars(module)]
    children = {id(child) for module in modules for child in module._modules.values()}
    return [module for module in modules if id(module) not in children]


def models_beside(model: Module) -> list[Module]:
    """Those with weights of their own, such as an EMA, a teacher, or a head that the optimizer doesn't know."""
    taken = set(map(id, model.parameters()))
    weights = {other: set(map(id, other.parameters())) for other in outermost_modules()}
    return [other for other, keys in weights.items() if keys and keys.isdisjoint(taken)]


def name_of(thing: object) -> str:
    """The script's own name for it, or else that of its class."""
    names = [name for name, value in vars(sys.modules["__main__"]).items() if value is thing]
    return names[0] if names else type(thing).__name__
