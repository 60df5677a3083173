"""Resolves loose requirements as pip would: where not all can have their newest release, the earlier line wins.

uv may instead go back years in an earlier package, to a release that had no cap yet on what the two share.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence

from packaging.version import Version

from zeromatrix.base.errors import CouldNotTell, StackFault
from zeromatrix.matrix.requirements import Requirement

MOST_TRIES = 6


def in_pips_order(
    loose: Sequence[Requirement],
    pins: Mapping[str, str],
    newest: Mapping[str, str],
    resolve: Callable[[Sequence[str]], dict[str, str]],
) -> dict[str, str]:
    """`pins` is uv's own answer, and `newest` what each would get alone. `resolve` takes constraints."""
    found = dict(pins)
    floors: list[str] = []

    def raised(floor: str) -> dict[str, str]:
        with contextlib.suppress(StackFault, CouldNotTell):
            return resolve([*floors, floor])
        return {}

    capped_first = sorted(loose, key=lambda each: "<" not in each.specifier and "~" not in each.specifier)
    for name in dict.fromkeys(each.name for each in capped_first if each.name in pins and each.name in newest):
        best = _release(newest[name])
        for tries in range(MOST_TRIES):
            if _release(found[name]) >= best or not (later := raised(f"{name}>{_release(found[name])}")):
                break
            found = later if tries or _release(later[name]) >= best else raised(f"{name}>={best}") or later
        floors.append(f"{name}>={_release(found[name])}")
    return found


def _release(version: str) -> Version:
    return Version(Version(version).public)
