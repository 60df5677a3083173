"""How the features of the features suite are spelled."""

import functools

from zeromatrix.base.errors import suggest
from zeromatrix.protocol.axes import AXES

Features = dict[str, str]


@functools.cache
def axes() -> dict[str, list[str]]:
    """The values of each axis, the plainest first."""
    return {axis: [value.name for value in values] for axis, values in AXES.items()}


def features_in(name: str) -> Features:
    """The features that a case's or a cause's name spells out."""
    return dict(word.partition("=")[::2] for word in name.split() if "=" in word)


def spelled(features: Features) -> str:
    return " ".join(f"{axis}={features[axis]}" for axis in axes() if axis in features)


def holds(case: str, cause: str) -> bool:
    return features_in(cause).items() <= features_in(case).items()


def checked_value(axis: str, value: str) -> str:
    """The value as the table spells it. Raises ValueError for what the table lacks."""
    if axis not in axes():
        raise ValueError(f"unknown axis {axis!r}{suggest(axis, axes())}")
    known = {name.lower(): name for name in axes()[axis]}
    if value.lower() not in known:
        raise ValueError(f"{axis} has no value {value!r}; choose from {', '.join(known.values())}")
    return known[value.lower()]


def checked_features(text: str) -> str:
    """`axis=value` words in any order, as the suite spells them."""
    features: Features = {}
    for word in text.removesuffix("(C++ build)").split() or [text]:
        axis, separator, value = word.lower().partition("=")
        if not separator:
            raise ValueError(f"{word!r} is not AXIS=VALUE, as in 'stage=2 dtype=bf16'")
        if axis in features:
            raise ValueError(f"{axis} stands twice in {text!r}")
        features[axis] = checked_value(axis, value)
    return spelled(features)
