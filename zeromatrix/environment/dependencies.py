"""Which of an environment's packages are there because another needs them."""

import contextlib
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from zeromatrix.environment.install import site_packages


def needed_by_others(folder: Path) -> set[str]:
    needs: dict[str, list[Requirement]] = {}
    for found in metadata.distributions(path=[str(site_packages(folder))]):
        for text in found.requires or ():
            with contextlib.suppress(InvalidRequirement):
                needs.setdefault(canonicalize_name(found.name), []).append(Requirement(text))
    needed: set[str] = set()
    seen = {(name, "") for name in needs}
    waiting = list(seen)
    while waiting:
        name, extra = waiting.pop()
        for need in needs.get(name, ()):
            if canonicalize_name(need.name) != name and (not need.marker or need.marker.evaluate({"extra": extra})):
                needed.add(canonicalize_name(need.name))
                asked = {(str(canonicalize_name(need.name)), each) for each in need.extras} - seen
                seen |= asked
                waiting += asked
    return needed
