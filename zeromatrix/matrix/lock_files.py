"""pylock.toml and uv.lock, as the packages that they pin."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from packaging import pylock
from uv import find_uv_bin

from zeromatrix.base import toml
from zeromatrix.base.errors import UsageError
from zeromatrix.base.files import read_user_text
from zeromatrix.base.text import one_line
from zeromatrix.matrix import requirement_files, requirements
from zeromatrix.matrix.packages import Package, PipOptions
from zeromatrix.matrix.pip_internals import public_index

SELECTION = re.compile(r"""["']([^"']+)["'] (not )?in (extras|dependency_groups)""")


def read(path: Path, root: Path) -> tuple[Package, ...]:
    text, name = read_user_text(path, requirement_files.MAX_MB), os.path.relpath(path, root)
    try:
        document = toml.loads(text)
        packages = _uv_lock(text, document, path, root) if path.suffix == ".lock" else _pylock(document, path, root)
    except (ValueError, pylock.PylockValidationError) as error:
        raise UsageError(f"{name}: not a valid lock file: {one_line(str(error))}") from None
    return tuple(replace(package, no_deps=True, locked=True) for package in packages)


def from_root(location: str, folder: Path, root: Path) -> str:
    """A lock or project file's paths start at its own folder."""
    if location.startswith("file://"):
        location = unquote(urlsplit(location).path)
    return location if "://" in location else f"./{os.path.relpath(folder / location, root)}"


def from_index(package: Package, index: str, folder: Path, root: Path) -> Package:
    """A package of the public index comes from the user's own default one, which may be a mirror of it."""
    location = from_root(index, folder, root)
    if "://" in location:
        return package if location.rstrip("/") == public_index().url else replace(package, index=location)
    if (root / location / package.requirement.name / "index.html").exists():
        return replace(package, options=PipOptions(extra_index_url=(location,)))
    return replace(package, options=PipOptions(find_links=(location,)))


def _uv_lock(text: str, document: dict[str, Any], path: Path, root: Path) -> list[Package]:
    """What `uv sync` would install. In a folder of its own, or uv might take the lock of a project above."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "uv.lock").write_text(text, encoding="utf-8")
        if path.with_name("pyproject.toml").is_file():
            shutil.copy(path.with_name("pyproject.toml"), folder)
        command = [find_uv_bin(), "export", "--frozen", "--offline", "--no-cache", "--format=requirements.txt"]
        done = subprocess.run(command, cwd=folder, env={}, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        raise ValueError(done.stderr.decode(errors="replace").rpartition("error: ")[2].replace(f"{folder}/", ""))
    indexes = {(each["name"], each.get("version")): each["source"].get("registry") for each in document["package"]}
    packages = []
    for package in requirement_files.parse(done.stdout.decode(), path, root).packages:
        wanted = package.requirement
        if wanted.path:
            package = replace(
                package, requirement=requirements.parse(wanted.at(from_root(wanted.path, path.parent, root)))
            )
        elif index := indexes.get((wanted.name, wanted.pin)):
            package = from_index(package, index, path.parent, root)
        packages.append(package)
    return packages


def _pylock(document: dict[str, Any], path: Path, root: Path) -> list[Package]:
    lock = pylock.Pylock.from_dict(document)
    return [_locked(each, lock.default_groups or (), path.parent, root) for each in lock.packages]


def _locked(entry: pylock.Package, groups: Sequence[str], folder: Path, root: Path) -> Package:
    files = [each for each in (entry.archive, entry.sdist, *(entry.wheels or ())) if each]
    hashes = tuple(f"sha256:{each.hashes['sha256']}" for each in files if "sha256" in each.hashes)
    places = [from_root(each.url or each.path or "", folder, root) for each in files]
    source = entry.vcs or entry.directory or entry.archive
    if entry.vcs:
        repository = entry.vcs.url or (folder / (entry.vcs.path or "")).resolve().as_uri()
        text = f"{entry.name} @ {entry.vcs.type}+{repository}@{entry.vcs.commit_id}"
    elif entry.directory:
        text = f"{entry.name} @ {from_root(entry.directory.path, folder, root)}"
    elif (
        source
        or not entry.version
        or (not entry.index and len(places) == 1 and public_index().files_host not in places[0])
    ):
        text = f"{entry.name} @ {places[0]}"
    else:
        text = f"{entry.name}=={entry.version}"
    text += f"#subdirectory={source.subdirectory}" if source and source.subdirectory else ""
    text += f" ; {_for_default_groups(str(entry.marker), groups)}" if entry.marker else ""
    package = Package(requirements.parse(text), hashes=hashes)
    index = entry.index or (str(root / places[0] / "..") if places and "://" not in places[0] else "")
    return from_index(package, index, folder, root) if index and not package.requirement.location else package


def _for_default_groups(marker: str, groups: Sequence[str]) -> str:
    """Only a lock file's marker can ask for an extra or a group, so that part is answered here."""

    def answered(asked: re.Match[str]) -> str:
        chosen = asked[3] == "dependency_groups" and asked[1] in groups
        return f"python_version {'>' if chosen != bool(asked[2]) else '<'} '2'"

    return SELECTION.sub(answered, marker)
