"""YAML read as text, with the line of every key. `python: 3.10` never becomes the number 3.1."""

from pathlib import Path
from typing import Any

import yaml

from zeromatrix.base.errors import UsageError
from zeromatrix.base.files import read_user_text
from zeromatrix.base.secrets import mask

MAX_MB, MAX_DEPTH, MAX_VALUES = 1, 32, 200_000
LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

Location = tuple[str | int, ...]


class Document:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: dict[Location, int] = {}
        self._values = 0
        text = read_user_text(path, MAX_MB)
        try:
            self._check_depth(text)
            root = yaml.compose(text, LOADER)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            source = "".join(text.split("\n")[line - 1 : line])
            hint = " (indent with spaces, not tabs)" if "\t" in source else f", at {mask(source.strip())[:80]!r}"
            if "nesting depth" in str(error.problem):  # libyaml's own limit, met while it reads ahead
                raise self._error_at(line, (), f"nested deeper than the limit of {MAX_DEPTH}") from error
            context = f"{error.context}, " if error.context else ""
            raise UsageError(f"{path}:{line}: not valid YAML: {context}{error.problem}{hint}") from error
        except yaml.YAMLError as error:
            raise UsageError(f"{path}: not valid YAML: {error}") from error
        self.data = None if root is None else self._convert(root, ())

    def error(self, location: Location, message: str) -> UsageError:
        known = _folded(location)
        while known and known not in self._lines:
            known = known[:-1]
        return self._error_at(self._lines.get(known, 1), location, message)

    def _error_at(self, line: int, location: Location, message: str) -> UsageError:
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
        return UsageError(f"{self.path}:{line}: {key + ': ' if key else ''}{message}")

    def _check_depth(self, text: str) -> None:
        """Refuses deep nesting before PyYAML composes the document, which it does by recursion."""
        depth = 0
        for event in yaml.parse(text, LOADER):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                line = event.start_mark.line + 1 if event.start_mark else 1
                raise self._error_at(line, (), f"nested deeper than the limit of {MAX_DEPTH}")

    def _convert(self, node: yaml.Node, location: Location, depth: int = 0) -> Any:
        line = node.start_mark.line + 1
        self._values += 1
        if self._values > MAX_VALUES:
            raise self._error_at(line, (), f"more than the limit of {MAX_VALUES} values, with aliases expanded")
        if depth > MAX_DEPTH:
            raise self._error_at(line, (), f"aliases nest deeper than the limit of {MAX_DEPTH}")
        self._lines.setdefault(_folded(location), line)
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, (*location, at), depth + 1) for at, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, location, depth)
        return None if node.tag == "tag:yaml.org,2002:null" else node.value

    def _mapping(self, node: yaml.MappingNode, location: Location, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        seen: dict[str, int] = {}
        merges: list[yaml.Node] = []
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise self._error_at(line, location, "a key must be plain text")
            if key.tag == "tag:yaml.org,2002:merge":
                merges += value.value if isinstance(value, yaml.SequenceNode) else [value]
                continue
            here = (*location, key.value)
            # http_proxy and HTTP_PROXY are two variables; elsewhere letter case doesn't matter.
            name = key.value if _folded(location)[-1:] == ("env",) else key.value.lower()
            if name in seen:
                raise self._error_at(line, here, f"duplicate key {key.value!r}, first on line {seen[name]}")
            seen[name] = line
            self._lines.setdefault(_folded(here), line)
            own[key.value] = self._convert(value, here, depth + 1)
        merged: dict[str, Any] = {}
        for source in merges:
            values = self._convert(source, location, depth + 1)
            if not isinstance(values, dict):
                raise self._error_at(source.start_mark.line + 1, location, "`<<` needs a mapping")
            merged = {**values, **merged}
        return {**merged, **own}


def _folded(location: Location) -> Location:
    return tuple(part.lower() if isinstance(part, str) else part for part in location)
