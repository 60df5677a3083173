"""Searches that ask a judge about as few candidates as they can, and step around those that can't be judged."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

from packaging.version import Version

Judgement = Literal["good", "bad", "not judged"]


def narrow(low: int, high: int, judge: Callable[[int, int], Judgement], likely: int = 0) -> tuple[int, int]:
    """The last good and the first bad position, where `low` is good and `high` is bad.

    `judge` gets a position, and about how many more it will be asked for. Those up to `likely` are tried one by one.
    """
    tried: set[int] = set()
    while untried := [position for position in range(low + 1, high) if position not in tried]:
        position = untried[0] if untried[0] <= likely else min(untried, key=lambda each: abs(2 * each - low - high))
        tried.add(position)
        judgement = judge(position, math.floor(math.log2(len(untried))))
        low, high = position if judgement == "good" else low, position if judgement == "bad" else high
    return low, high


def smallest_set(names: Sequence[str], judge: Callable[[frozenset[str], int], Judgement], likely: int = 0) -> list[str]:
    """Some of `names` that are bad together, none of which can be left out. All are bad together, and none is good.

    The shortest bad start of the list ends in a culprit. If that is not bad alone, its partner lies before it.
    """
    found: list[str] = []
    rest = list(names)

    def with_start(count: int, left: int) -> Judgement:
        return judge(frozenset([*found, *rest[:count]]), left)

    while rest:
        low, high = narrow(0, len(rest), with_start, likely)
        group = rest[low:high]
        found += group
        del rest[low:]
        if len(group) > 1:  # those between could not be judged
            for name in group:
                if len(found) > 1 and judge(frozenset([*found, *rest]) - {name}, 1) == "bad":
                    found.remove(name)
        if rest and judge(frozenset(found), 0) == "bad":
            break
    return [name for name in names if name in found]


def releases_between(released: Sequence[Version], good: Version, bad: Version) -> list[Version]:
    """Both ends, and between them one build of each release: of `good`'s flavour if there is one."""
    builds = {version.public: version for version in sorted(released, key=lambda each: each.local == good.local)}
    inside = [each for each in builds.values() if min(good, bad) < each < max(good, bad)]
    between = [each for each in inside if each.public not in (good.public, bad.public)]
    return sorted([good, *between, bad], reverse=good > bad)
