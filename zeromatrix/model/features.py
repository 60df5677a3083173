"""Validates the features that a user names, and matches a cause to cases."""

import functools

from zeromatrix.base.errors import suggest
from zeromatrix.protocol.features import AXES, BUILD_MARK, features_in, spelled


@functools.cache
def axes() -> dict[str, list[str]]:
    """The values of each axis, the simplest first."""
    return {axis: [value.name for value in values] for axis, values in AXES.items()}


def holds(case: str, cause: str) -> bool:
    return features_in(cause).items() <= features_in(case).items()


def checked_value(axis: str, value: str) -> str:
    """The value as the table spells it. Raises ValueError for what the table lacks."""
    if axis not in axes():
        raise ValueError(f"unknown feature {axis!r}{suggest(axis, axes())}")
    known = {name.lower(): name for name in axes()[axis]}
    if value.lower() not in known:
        raise ValueError(f"{axis} has no value {value!r}; choose from {', '.join(known.values())}")
    return known[value.lower()]


def checked_features(text: str) -> str:
    """`axis=value` words in any order, as the suite spells them."""
    features: dict[str, str] = {}
    for word in text.removesuffix(BUILD_MARK).split() or [text]:
        axis, separator, value = word.lower().partition("=")
        if not separator:
            raise ValueError(f"{word!r} is not FEATURE=VALUE, as in 'stage=2 dtype=bf16'")
        if axis in features:
            raise ValueError(f"{axis} stands twice in {text!r}")
        features[axis] = checked_value(axis, value)
    return spelled(features)
