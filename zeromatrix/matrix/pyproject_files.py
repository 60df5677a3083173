"""pyproject.toml: a project with its dependencies, extras and groups, and where `tool.uv` takes them from."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from packaging.dependency_groups import resolve_dependency_groups
from packaging.errors import ExceptionGroup
from packaging.markers import Marker
from packaging.utils import canonicalize_name

from zeromatrix.base import toml
from zeromatrix.base.errors import UsageError, suggest
from zeromatrix.base.files import read_user_text
from zeromatrix.base.text import one_line
from zeromatrix.matrix import requirement_files, requirements
from zeromatrix.matrix.lock_files import from_index, from_root
from zeromatrix.matrix.packages import EXCLUDE_NEWER, FIRST_INDEX, Package, PipOptions

Table = Mapping[str, Any]
AUTO_BACKEND = 'uv\'s torch-backend = "auto" is not followed, so torch comes from the default index; name a backend'
TORCH_INDEXES, OF_A_TORCH_BACKEND = "https://download.pytorch.org/whl", ("torch", "torchvision", "torchaudio")


def read(path: Path, chosen: Sequence[str], root: Path) -> tuple[Package, ...]:
    """Each of `chosen` is an extra or a dependency group."""
    name = os.path.relpath(path, root)
    try:
        document = toml.loads(read_user_text(path, requirement_files.MAX_MB))
        return tuple(_Project(document, path.parent, root, list(map(canonicalize_name, chosen))).packages())
    except ExceptionGroup as errors:
        raise UsageError(f"{name}: {one_line(str(errors.exceptions[0]))}") from None
    except ValueError as error:
        raise UsageError(f"{name}: {one_line(str(error))}") from None
    except (TypeError, AttributeError, KeyError) as error:
        raise UsageError(f"{name}: a table of its dependencies has the wrong form: {error!r}") from None


def own_project(folder: Path, extras: Sequence[str], root: Path) -> Package:
    location = from_root(".", folder, root).removesuffix("/.")
    return Package(requirements.parse(f"{location}[{','.join(extras)}]" if extras else location))


def _by_name(table: Table) -> dict[str, Any]:
    return {canonicalize_name(name): value for name, value in table.items()}


class _Project:
    def __init__(self, document: Table, folder: Path, root: Path, chosen: Sequence[str]) -> None:
        self._document, self._folder, self._root, self._chosen = document, folder, root, chosen
        self._project = document.get("project", {})
        uv = document.get("tool", {}).get("uv", {})
        self._uv = {**uv.get("pip", {}), **uv}
        self._extras = _by_name(self._project.get("optional-dependencies", {}))
        self._groups = _by_name(document.get("dependency-groups", {}))
        if "dev-dependencies" in self._uv:
            self._groups["dev"] = [*self._groups.get("dev", ()), *self._uv["dev-dependencies"]]

    @property
    def _is_a_package(self) -> bool:
        """A file may only list dependencies, for scripts that lie beside it."""
        has_package = (self._folder / "setup.py").exists() or (self._folder / "src").is_dir()
        is_built = "build-system" in self._document or "scripts" in self._project or has_package
        return bool(self._uv.get("package", is_built))

    def packages(self) -> Iterator[Package]:
        dynamic = {"dependencies", "optional-dependencies"} & set(self._project.get("dynamic", ()))
        # Only building it tells what it needs.
        is_opaque = self._is_a_package and bool(dynamic or not self._project)
        for name in self._chosen:
            if name not in (known := [*self._extras, *self._groups]) and not is_opaque:
                raise ValueError(f"it has no extra or group {name!r}{suggest(name, known) if known else ''}")
        extras = [name for name in self._chosen if name in self._extras or name not in self._groups]
        groups = resolve_dependency_groups(self._groups, *(name for name in self._chosen if name in self._groups))
        texts = [*self._project.get("dependencies", ()), *groups]
        found = [self._sourced(each) for each in dict.fromkeys(self._expanded(texts, extras, set()))]
        if self._is_a_package:
            found.append(replace(own_project(self._folder, extras * is_opaque, self._root), no_deps=not is_opaque))
        for key in ("constraint-dependencies", "override-dependencies"):
            limits = map(requirements.parse, self._uv.get(key, ()))
            found += [Package(each, constraint=True, override=key.startswith("override")) for each in limits]
        options = self._options()
        return (replace(each, options=PipOptions.joined([options, each.options])) for each in found)

    def _expanded(
        self, texts: Sequence[str], extras: Sequence[str], seen: set[str]
    ) -> Iterator[requirements.Requirement]:
        """An extra may name others, as `project[extra]`."""
        for wanted in map(requirements.parse, texts):
            if wanted.name != canonicalize_name(self._project.get("name", "-")):
                yield wanted
            elif _holds(wanted.marker):
                yield from self._expanded((), wanted.extras.strip("[]").split(","), seen)
        for extra in map(canonicalize_name, extras):
            if extra not in seen:
                seen.add(extra)
                yield from self._expanded(self._extras.get(extra, ()), (), seen)

    def _sourced(self, wanted: requirements.Requirement) -> Package:
        stated = _by_name(self._uv.get("sources", {})).get(wanted.name, [])
        for source in stated if isinstance(stated, list) else [stated]:
            only = source.get("extra") or source.get("group")
            if _holds(source.get("marker", "")) and (not only or canonicalize_name(only) in self._chosen):
                if "index" in source:
                    return self._from_named_index(Package(wanted), source["index"])
                inner = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
                return Package(requirements.parse(wanted.at(self._location(wanted.name, source) + inner)))
        backend = self._uv.get("torch-backend")
        if backend not in (None, "auto") and wanted.name in OF_A_TORCH_BACKEND:
            return from_index(Package(wanted), f"{TORCH_INDEXES}/{backend}", self._folder, self._root)
        return Package(wanted)

    def _location(self, name: str, source: Table) -> str:
        if "git" in source:
            ref = source.get("rev") or source.get("tag") or source.get("branch")
            return f"git+{source['git'].removeprefix('git+')}{f'@{ref}' if ref else ''}"
        if not source.get("workspace"):
            return from_root(source.get("url") or source["path"], self._folder, self._root)
        patterns = self._uv.get("workspace", {}).get("members", ())
        for member in (each for pattern in patterns for each in self._folder.glob(pattern) if each.is_dir()):
            if own_project(member, (), self._root).requirement.package(self._root) == name:
                return from_root(".", member, self._root)
        raise ValueError(f"{name} is no member of its workspace; name the workspace's own pyproject.toml or uv.lock")

    def _from_named_index(self, package: Package, name: str) -> Package:
        indexes = {each.get("name"): each for each in self._uv.get("index", ())}
        if name not in indexes:
            raise ValueError(f"{package.requirement.name} comes from the index {name!r}, which `tool.uv.index` lacks")
        if indexes[name].get("format") == "flat":
            return replace(package, options=PipOptions(find_links=self._addresses([indexes[name]["url"]])))
        return from_index(package, indexes[name]["url"], self._folder, self._root)

    def _addresses(self, written: Sequence[str]) -> tuple[str, ...]:
        return tuple(from_root(each, self._folder, self._root) for each in written)

    def _options(self) -> PipOptions:
        uv = self._uv
        shared = [each for each in uv.get("index", ()) if not each.get("explicit")]
        flat = [each["url"] for each in shared if each.get("format") == "flat"]
        default = [each["url"] for each in shared if each.get("default")] or list(filter(None, [uv.get("index-url")]))
        extra = [each["url"] for each in shared if each["url"] not in (*flat, *default)] + uv.get("extra-index-url", [])
        flags = {
            "--no-index": uv.get("no-index"),
            "--pre": uv.get("prerelease") == "allow",
            FIRST_INDEX: extra and uv.get("index-strategy", "first-index") == "first-index",
            f"{EXCLUDE_NEWER}{uv.get('exclude-newer')}": uv.get("exclude-newer"),
        }
        return PipOptions(
            self._addresses(default[:1]),
            self._addresses(extra),
            self._addresses([*uv.get("find-links", ()), *flat]),
            tuple(uv.get("allow-insecure-host", ())),
            tuple(flag for flag, is_on in flags.items() if is_on),
            (AUTO_BACKEND,) if uv.get("torch-backend") == "auto" else (),
        )


def _holds(marker: str) -> bool:
    return not marker or Marker(marker).evaluate()
