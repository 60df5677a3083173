"""A case is one value of every axis. This names it, says whether it means anything, and gives its recipe."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

from zeromatrix.protocol.features import AXES, BASE_CONFIG, BUILD_MARK, EXCLUDED, Value, spelled

from .recipe import Recipe

Case = dict[str, str]
Feature = tuple[str, str]

VALUES = {(axis, value.name): value for axis, values in AXES.items() for value in values}
PLAIN = {axis: values[0].name for axis, values in AXES.items()}
_ONLY = [
    (axis, name, other, allowed.split())
    for (axis, name), value in VALUES.items()
    for other, allowed in value.only.items()
]


def features_of(case: Case) -> Case:
    """The stage, and what is not plain."""
    return {axis: case[axis] for axis in AXES if axis == "stage" or case[axis] != PLAIN[axis]}


def name_of(case: Case) -> str:
    return spelled(features_of(case)) + (f" {BUILD_MARK}" if any(value.op for value in values_of(case)) else "")


def values_of(case: Case) -> list[Value]:
    return [VALUES[axis, case[axis]] for axis in AXES]


def has(case: Case, features: Iterable[Feature]) -> bool:
    return all(case[axis] == name for axis, name in features)


def _unmet(case: Case) -> tuple[str, list[str]] | None:
    for axis, name, other, allowed in _ONLY:
        if case[axis] == name and case[other] not in allowed:
            return other, allowed
    return None


def is_valid(case: Case) -> bool:
    return _unmet(case) is None and not any(has(case, features.items()) for features in EXCLUDED)


def simplest(features: Case) -> Case | None:
    """The simplest valid case that has these features, if there is one."""
    case = {**PLAIN, **features}
    unmet = _unmet(case)
    if unmet is None:
        return case if is_valid(case) else None
    axis, allowed = unmet
    if axis in features:
        return None
    return next(filter(None, (simplest({**features, axis: name}) for name in allowed)), None)


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in changes.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both else copy.deepcopy(value)
    return result


def recipe_of(case: Case, ranks: int, backend: str) -> Recipe:
    config, fields = copy.deepcopy(BASE_CONFIG), {}
    for value in values_of(case):
        config = merged(config, value.config)
        fields.update(value.sets)
    if not fields.get("named"):
        del config["optimizer"]
    return Recipe(
        ranks=ranks,
        config=config,
        limit=max(value.limit for value in values_of(case)),
        backend="" if case["compile"] == PLAIN["compile"] else backend,
        **fields,
    )
