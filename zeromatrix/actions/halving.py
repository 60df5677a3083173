"""Searches that ask a judge about as few candidates as they can, and step around those that can't be judged."""

import math
from collections.abc import Callable, Sequence

from packaging.version import Version

from zeromatrix.experiments.shows import Judgement


def narrow(low: int, high: int, judge: Callable[[int, int], Judgement], likely: int = 0) -> tuple[int, int]:
    """The last good and the first bad position, where `low` is good and `high` is bad.

    `judge` gets a position, and about how many more it will be asked for. Those up to `likely` are tried one by one.
    """
    tried: set[int] = set()
    while untried := [position for position in range(low + 1, high) if position not in tried]:
        position = untried[0] if untried[0] <= likely else min(untried, key=lambda middle: abs(2 * middle - low - high))
        tried.add(position)
        judgement = judge(position, math.floor(math.log2(len(untried))))
        if judgement == "good":
            low = position
        elif judgement == "bad":
            high = position
    return low, high


def smallest_set(names: Sequence[str], judge: Callable[[frozenset[str], int], Judgement], likely: int = 0) -> list[str]:
    """Some of `names` that are bad together, none of which can be left out. All are bad together, and none is good.

    The shortest bad start of the list ends in a culprit. If that is not bad alone, its partner lies before it.
    """
    culprits: list[str] = []
    rest = list(names)

    def with_start(count: int, left: int) -> Judgement:
        return judge(frozenset([*culprits, *rest[:count]]), left)

    while rest:
        low, high = narrow(0, len(rest), with_start, likely)
        group = rest[low:high]
        culprits += group
        del rest[low:]
        if len(group) > 1:  # those between could not be judged
            for name in group:
                if len(culprits) > 1 and judge(frozenset([*culprits, *rest]) - {name}, 1) == "bad":
                    culprits.remove(name)
        if rest and judge(frozenset(culprits), 0) == "bad":
            break
    return [name for name in names if name in culprits]


def releases_between(released: Sequence[Version], good: Version, bad: Version) -> list[Version]:
    """Both ends, and between them one build of each release: of `good`'s flavour if there is one."""
    builds = {version.public: version for version in sorted(released, key=lambda build: build.local == good.local)}
    inside = [build for build in builds.values() if min(good, bad) < build < max(good, bad)]
    between = [release for release in inside if release.public not in (good.public, bad.public)]
    return sorted([good, *between, bad], reverse=good > bad)
