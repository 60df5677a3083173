"""Changes to a config. They are a mapping like the config's own values, with a mapping for each config inside."""

from __future__ import annotations

from typing import Any

# A config that has it is a small copy's, also once the script has saved it.
MARK = "_zeromatrix_small_copy"
# A quantized checkpoint's copy has plain weights.
REMOVED = ("quantization_config",)


def differences(real: dict[str, Any], small: dict[str, Any]) -> dict[str, Any]:
    """The changes that make one into the other. They mark it and each config inside."""
    changes: dict[str, Any] = {MARK: True}
    for key, value in small.items():
        if is_inner_config(key, value):
            changes[key] = differences(real[key], value)
        elif value != real.get(key):
            changes[key] = value
    return changes


def is_inner_config(key: str, value: Any) -> bool:
    is_plain_value = key in (*REMOVED, "per_layer_config")
    return isinstance(value, dict) and not is_plain_value and (key.endswith("config") or "model_type" in value)


def changed(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    result = {key: value for key, value in values.items() if key not in REMOVED}
    for key, value in changes.items():
        is_inner = isinstance(value, dict) and MARK in value
        result[key] = changed(values.get(key) or {}, value) if is_inner else value
    return result


def with_derived_sizes(written: dict[str, Any], built: dict[str, Any]) -> dict[str, Any]:
    """A size that the real file leaves out, such as `head_dim`, would be worked out anew from the smaller ones."""
    completed = dict(written)
    for key, value in built.items():
        if is_inner_config(key, value) and isinstance(written.get(key), dict):
            completed[key] = with_derived_sizes(written[key], value)
        elif type(value) is int and written.get(key) is None and key.endswith(("_dim", "_size", "_heads")):
            completed[key] = value
    return completed


def with_sizes_of(other: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    resized = dict(values)
    for key, value in values.items():
        if is_inner_config(key, value) and isinstance(other.get(key), dict):
            resized[key] = with_sizes_of(other[key], value)
        elif type(value) is int and type(other.get(key)) is int:
            resized[key] = other[key]
    return resized


def change(config: Any, changes: dict[str, Any]) -> None:
    """Changes one of transformers' config objects."""
    for key in REMOVED:
        vars(config).pop(key, None)
    for key, value in changes.items():
        inner = vars(config).get(key)
        if not (isinstance(value, dict) and MARK in value):
            vars(config)[key] = value
        elif isinstance(inner, dict):
            vars(config)[key] = changed(inner, {name: part for name, part in value.items() if name != MARK})
        elif inner is not None:
            change(inner, value)


def overwritten(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, int]:
    """The real sizes that the changes replace."""
    return {name: size for name, size in sizes(values).items() if name in sizes(changes)}


def sizes(values: dict[str, Any]) -> dict[str, int]:
    """Its whole numbers, by their dotted names."""
    found = {key: value for key, value in values.items() if type(value) is int}
    for key, value in values.items():
        if isinstance(value, dict):
            found |= {f"{key}.{name}": size for name, size in sizes(value).items()}
        elif isinstance(value, (list, tuple)) and key.endswith("channels"):
            found |= {f"{key}.{at}": size for at, size in enumerate(value)}
    return dict(sorted(found.items()))
