"""Ties packages to an index. In uv only a project file can do that, so one is written for each step."""

from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

from zeromatrix.base.secrets import without_credentials
from zeromatrix.environment import indexes
from zeromatrix.matrix.packages import Package


class Ties:
    def __init__(self, packages: Sequence[Package], addresses: Mapping[str, tuple[str, bool]]) -> None:
        """`addresses` gives each index's URL, and whether it is flat."""
        self._requirements = [package.requirement.text for package in packages]
        used = {package.requirement.name: package.index for package in packages if package.index}
        # Plain names, as they become part of a variable's name.
        names = {index: f"tied{at}" for at, index in enumerate(dict.fromkeys(used.values()))}
        self._sources = {package: names[index] for package, index in used.items()}
        self._indexes = {
            name: (indexes.complete(addresses[index][0], f"the index {index}"), addresses[index][1])
            for index, name in names.items()
        }

    def index_of(self) -> dict[str, indexes.PackageIndex]:
        """The index of each tied package."""
        return {package: indexes.PackageIndex(*self._indexes[name]) for package, name in self._sources.items()}

    def credentials(self) -> dict[str, str]:
        """The indexes' logins as uv's variables, so that no file holds them."""
        variables = {}
        for name, (url, _) in self._indexes.items():
            parts = urlsplit(url)
            if parts.username:
                variables[f"UV_INDEX_{name.upper()}_USERNAME"] = unquote(parts.username)
                variables[f"UV_INDEX_{name.upper()}_PASSWORD"] = unquote(parts.password or "")
        return variables

    def tables(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "url": without_credentials(url), "explicit": True, "format": "flat" if flat else "simple"}
            for name, (url, flat) in self._indexes.items()
        ]

    def pyproject(self) -> dict[str, Any]:
        sources = {package: {"index": name} for package, name in self._sources.items()}
        return {
            "project": {"name": "the-stack", "version": "0", "dependencies": self._requirements},
            "tool": {"uv": {"sources": sources, "index": self.tables()}},
        }
