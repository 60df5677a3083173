"""Notices files of an environment that are gone or changed, by their size and time: torch is too large to hash."""

import base64
import csv
import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from zeromatrix.base.files import read_json, write_whole

FILE = "inventory.json"


@dataclass(frozen=True)
class Damage:
    """Paths are relative to the environment."""

    missing: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.missing or self.changed)

    def __str__(self) -> str:
        files = [*self.missing, *self.changed]
        return f"{files[0]} is missing or changed{f', and {len(files) - 1} more' if files[1:] else ''}"


class _Claim(NamedTuple):
    """A line of a package's RECORD; `checksum` and `size` may be empty."""

    package: str
    checksum: str
    size: str


def take(folder: Path) -> None:
    files = {name: [status.st_size, status.st_mtime_ns] for name, status in _files(folder)}
    write_whole(folder / FILE, json.dumps(files))


def damage(folder: Path) -> Damage:
    """The files that have gone or changed since the inventory was taken."""
    known = read_json(folder / FILE)
    if not known:  # built by a release that took none
        if not (found := against_records(folder)):
            take(folder)
        return found
    found, touched = Damage(), []
    for name, (size, time) in known.items():
        try:
            status = os.lstat(f"{folder}/{name}")
        except OSError:
            found.missing.append(name)
            continue
        if status.st_size != size:
            found.changed.append(name)
        elif status.st_mtime_ns != time:
            touched.append(name)
    if touched:  # a restored copy has new times and the same content
        claims = _claims(folder)
        found.changed.extend(name for name in touched if not _has_claimed_content(folder / name, claims[name]))
        if not found:
            take(folder)
    return found


def against_records(folder: Path) -> Damage:
    """Holds the files to each package's RECORD. This finds damage that came with them from uv's cache."""
    found = Damage([] if (folder / "pyvenv.cfg").exists() else ["pyvenv.cfg"])
    for name, claims in _claims(folder).items():
        try:
            size = os.stat(f"{folder}/{name}").st_size
        except OSError:
            found.missing.append(name)
            continue
        # IPEX's METADATA was edited after its RECORD was written, and two packages may bring the same file.
        if size and name.endswith(".dist-info/METADATA"):
            continue
        if all(claim.size.isdecimal() and size < int(claim.size) for claim in claims):
            found.changed.append(name)
    return found


def packages_of(folder: Path, files: Iterable[str]) -> set[str]:
    claims = _claims(folder)
    found = {claim.package for name in files for claim in claims[name]}
    # A damaged RECORD may no longer list its own path.
    return found | {_package(part) for name in files for part in Path(name).parts[3:4] if part.endswith(".dist-info")}


def _package(dist_info: str) -> str:
    return canonicalize_name(dist_info.partition("-")[0])


def _claims(folder: Path) -> defaultdict[str, list[_Claim]]:
    claims = defaultdict(list)
    for info in folder.glob("lib/*/site-packages/*.dist-info"):
        site, package = str(info.parent.relative_to(folder)), _package(info.name)
        try:
            lines = list(csv.reader((info / "RECORD").read_text("utf-8", "replace").splitlines()))
        except (OSError, csv.Error):
            lines = [[f"{info.name}/RECORD", "", ""]]
        for name, checksum, size in (line for line in lines if len(line) == 3 and "__pycache__" not in line[0]):
            claims[os.path.normpath(f"{site}/{name}")].append(_Claim(package, checksum, size))
    return claims


def _has_claimed_content(file: Path, claims: list[_Claim]) -> bool:
    size = str(file.lstat().st_size)  # a RECORD line with another size was wrong from the start
    claimed = {each.checksum.rstrip("=") for each in claims if each.size == size and each.checksum[:7] == "sha256="}
    if not claimed:
        return True
    total = hashlib.sha256()
    with file.open("rb") as content:
        while block := content.read(1 << 20):
            total.update(block)
    return f"sha256={base64.urlsafe_b64encode(total.digest()).decode().rstrip('=')}" in claimed


def _files(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    start = len(str(folder)) + 1
    for parent, folders, files in os.walk(folder):
        ours = ("caches", "users") if parent == str(folder) else ()
        folders[:] = [name for name in folders if name not in ("__pycache__", *ours)]
        for name in files:
            if not ours or name == "pyvenv.cfg":
                yield f"{parent}/{name}"[start:], os.lstat(f"{parent}/{name}")
