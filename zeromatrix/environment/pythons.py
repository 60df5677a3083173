"""Finds the interpreter of a stack, and asks an interpreter what it has installed."""

import functools
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name
from packaging.version import Version

from zeromatrix.base.errors import CouldNotTell, Unavailable
from zeromatrix.base.files import cache_folder
from zeromatrix.base.process import last_line
from zeromatrix.matrix.schema import python_specifier
from zeromatrix.tasks.stack import Stack

OLDEST = Version("3.9")
HOST_VARIABLE = "ZEROMATRIX_HOST_PYTHON"
ASK_VERSION = "import json, sys; print(json.dumps('.'.join(map(str, sys.version_info[:3]))))"
ASK_PACKAGES = """
import sys
sys.path[:] = filter(None, sys.path)
import json, os, site
from importlib import metadata
sites = ([site.getusersitepackages()] if site.ENABLE_USER_SITE else []) + site.getsitepackages()
print(json.dumps({
    "sites": [path for path in sites if os.path.isdir(path)],
    "packages": [
        [meta["Name"], meta["Version"], bool(found.read_text("direct_url.json"))]
        for found in metadata.distributions() for meta in [found.metadata] if meta and meta["Name"]
    ],
}))
"""


@dataclass(frozen=True)
class Installed:
    version: str
    direct: bool


@dataclass(frozen=True)
class Python:
    path: Path
    version: str


@dataclass(frozen=True)
class Host:
    python: Python
    sites: list[str]
    versions: dict[str, str]


def _ask(python: Path, code: str, variables: Mapping[str, str], *flags: str) -> Any:
    try:
        done = subprocess.run(
            [python, "-B", *flags, "-c", code],
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        return json.loads(last_line(done.stdout))
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None


def _python_at(path: Path) -> Python | None:
    version = _ask(path, ASK_VERSION, os.environ, "-E", "-S")
    return Python(path, version) if version else None


def _read_packages(python: Path, variables: Mapping[str, str]) -> tuple[list[str], dict[str, Installed]]:
    answer = _ask(python, ASK_PACKAGES, variables)
    if answer is None:
        raise CouldNotTell(f"{python} can't list its packages")
    # Reversed, so that the one first on sys.path stays.
    packages = {canonicalize_name(name): Installed(*facts) for name, *facts in reversed(answer["packages"])}
    return answer["sites"], dict(sorted(packages.items()))


def installed(python: Path, variables: Mapping[str, str]) -> dict[str, Installed]:
    return _read_packages(python, variables)[1]


def _path_folders(variables: Mapping[str, str]) -> list[Path]:
    """The folders on PATH, without those of shims: they are slow, and one of an inactive version fails."""
    folders = map(Path, filter(None, variables.get("PATH", "").split(os.pathsep)))
    return [folder for folder in folders if folder.name != "shims"]


def _on_path(variables: Mapping[str, str]) -> Iterator[Path]:
    """Every python3 on PATH. python-discovery would merge the virtual environments of one base Python."""
    for folder in _path_folders(variables):
        yield from sorted(path for path in folder.glob("python3*") if re.fullmatch(r"python3(\.\d+)?", path.name))


def _running() -> Python:
    path = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    return Python(path, ".".join(map(str, sys.version_info[:3])))


@functools.cache
def _others() -> list[Python]:
    from python_discovery import DiskCache, iter_interpreters  # seldom needed

    # Of pyenv's, python-discovery knows only the active ones.
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser().glob("versions/*/bin")
    variables = {**os.environ, "PATH": os.pathsep.join(map(str, [*_path_folders(os.environ), *sorted(pyenv)]))}
    try:
        found = list(iter_interpreters("cpython3", cache=DiskCache(cache_folder() / "pythons"), env=variables))
    except OSError:  # the cache can't be written, which `doctor` is there to say
        found = list(iter_interpreters("cpython3", env=variables))
    pythons = [
        Python(Path(each.system_executable).resolve(), ".".join(map(str, each.version_info[:3])))
        for each in found
        if each.system_executable
    ]
    return [python for python in pythons if Version(python.version) >= OLDEST]


def find(wanted: str | None) -> Python:
    """The one that runs zeromatrix if it fits, else the newest that does."""
    if wanted is None or _running().version in python_specifier(wanted):
        return _running()
    fitting = [python for python in _others() if python.version in python_specifier(wanted)]
    if not fitting:
        found = ", ".join(sorted({python.version for python in (_running(), *_others())}, key=Version))
        raise CouldNotTell(f"no Python {wanted} (found {found}); install one, as with `uv python install '{wanted}'`")
    return max(fitting, key=lambda python: Version(python.version))


def find_host(stack: Stack, root: Path, variables: Mapping[str, str]) -> Host:
    """The stack's `environment`, or the first Python of this machine that has what the stack inherits."""
    named = stack.environments_python(root)
    if named and not named.exists():
        raise Unavailable(f"the environment {stack.levels[0].environment} is missing: there is no {named}")
    chosen = named or os.environ.get(HOST_VARIABLE)
    # Links stay unresolved, as a virtual environment's python leads to one with other packages.
    paths = [Path(chosen).absolute()] if chosen else [*_on_path(variables), Path(sys.executable), _running().path]
    wanted, stated = stack.levels[0].python if named else stack.settings.python, stack.inherit or []
    objections: list[tuple[bool, str]] = []
    for path in {(path.parent.resolve(), path.resolve()): path for path in paths}.values():
        python = _python_at(path)
        if python is None or Version(python.version) < OLDEST:
            continue
        sites, packages = _read_packages(path, variables)
        unmet = [need for need in stated if need.name not in packages or not need.allows(packages[need.name].version)]
        if unmet:
            found = packages.get(unmet[0].name)
            has = f"{unmet[0].name} {found.version}" if found else f"no {unmet[0].name}"
            objections.append((found is None, f"{has}, not {unmet[0].text}" if found else has))
        elif wanted and python.version not in python_specifier(wanted):
            objections.append((False, f"Python {python.version}, not {wanted}"))
        else:
            return Host(python, sites, {name: package.version for name, package in packages.items()})
    if named:
        raise CouldNotTell(
            f"{named} has {min(objections)[1]}" if objections else f"{named} is no Python {OLDEST} or later"
        )
    cause = min(objections)[1] if objections else f"no usable Python{f' at {HOST_VARIABLE}' if chosen else ''}"
    raise Unavailable(f"the host has {cause}; {image_advice(stack)}")


def image_advice(stack: Stack) -> str:
    image = stack.settings.image or stack.ci.image
    stated = ", ".join(need.text for need in stack.inherit or []) or "it"
    return f"run it in the image {image}" if image else f"run it in an image that has {stated}"
