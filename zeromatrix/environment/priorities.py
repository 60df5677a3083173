"""Resolves loose requirements as pip would: one that the user names gets its newest release before any dependency does.

To have the newest release of a dependency, uv may go back years in a package that caps it.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence

from packaging.version import Version

from zeromatrix.base.errors import StackFault

MOST_TRIES = 6


def named_first(
    names: Sequence[str],
    pins: Mapping[str, str],
    newest: Mapping[str, str],
    resolve: Callable[[Sequence[str]], dict[str, str]],
) -> dict[str, str]:
    """`newest` is what each would get alone. `resolve` takes constraints. No named package goes back for another."""
    found = dict(pins)
    known = [name for name in names if name in found and name in newest]

    def raised(name: str, floor: str) -> dict[str, str]:
        with contextlib.suppress(StackFault):
            return resolve([f"{name}{floor}", *(f"{each}>={_release(found[each])}" for each in known)])
        return {}

    for name in known:
        if _release(found[name]) < _release(newest[name]):
            found = raised(name, f">={_release(newest[name])}") or found
        for _ in range(MOST_TRIES):
            if _release(found[name]) >= _release(newest[name]) or not (
                later := raised(name, f">{_release(found[name])}")
            ):
                break
            found = later
    return found


def _release(version: str) -> Version:
    return Version(Version(version).public)
