"""A pip requirement in any of its forms: pin, wheel URL, git address or local path."""

import contextlib
import functools
import re
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

from packaging.markers import InvalidMarker, Marker
from packaging.requirements import InvalidRequirement
from packaging.requirements import Requirement as Pep508
from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from zeromatrix.matrix.project_names import stated_name

# packaging reads neither a bare location nor a path with a space, so it gets only the name and the marker of these.
NAMED_LOCATION = re.compile(r"([A-Za-z0-9][\w.-]*\s*(?:\[[^\]]*\])?)\s*@\s*((?:[\w+]+://|[./~$]).*)")
FRAGMENT = re.compile(r"#(?=(?:sha\d+|md5|egg|subdirectory)=)")
ARCHIVES = (".whl", ".tar.gz", ".zip")


@dataclass(frozen=True)
class Requirement:
    text: str
    name: str = ""
    extras: str = ""
    specifier: str = ""
    marker: str = ""
    url: str = ""
    path: str = ""
    # What follows the `#` of a path; a URL keeps its own.
    fragment: str = ""

    @property
    def file_name(self) -> str:
        return (unquote(urlsplit(self.url).path) if self.url else self.path).rpartition("/")[2]

    @property
    def sha256(self) -> str | None:
        return dict(parse_qsl(self.fragment or urlsplit(self.url).fragment, keep_blank_values=True)).get("sha256")

    @property
    def pin(self) -> str:
        """The one version asked for, if there is one."""
        if self.file_name.endswith(".whl"):
            return self.file_name.split("-")[1]
        exact = [part.version for part in SpecifierSet(self.specifier) if part.operator in ("==", "===")]
        return next((version for version in exact if "*" not in version), "")

    @property
    def location(self) -> str:
        return self.url or self.path

    @property
    def git(self) -> tuple[str, str] | None:
        """The repository's address and the ref."""
        if not self.url.startswith("git+"):
            return None
        address = self.url[4:].partition("#")[0]
        if "@" in urlsplit(address).path:
            address, _, ref = address.rpartition("@")
            return address, ref
        return address, "HEAD"

    def local(self, root: Path) -> Path:
        return (root / Path(self.path).expanduser()).resolve()

    def at(self, location: str, name: str = "") -> str:
        """Its text with another location."""
        location += f"#{self.fragment}" if self.fragment else ""
        name = name or self.name
        text = f"{name}{self.extras} @ {location}" if name else f"{location}{self.extras}"
        return f"{text} ; {self.marker}" if self.marker else text

    def anchored(self, folder: Path) -> "Requirement":
        """The same requirement with an absolute path, so that it means the same from every working folder."""
        if not self.path:
            return self
        return replace(self, path=str(self.local(folder)), text=self.at(self.local(folder).as_uri()))

    def package(self, root: Path) -> str:
        """The name; for a bare address or path, the best guess at it."""
        if self.name:
            return self.name
        if self.git:
            return canonicalize_name(self.git[0].rstrip("/").rpartition("/")[2].removesuffix(".git"))
        if self.url or not self.local(root).is_dir():
            return canonicalize_name(re.split(r"-\d", self.file_name)[0])
        return canonicalize_name(stated_name(self.local(root)) or self.local(root).name)

    def allows(self, version: str) -> bool:
        return SpecifierSet(self.specifier).contains(version, prereleases=True)


def is_address(source: str) -> bool:
    return "://" in source or source.startswith("git@")


@functools.cache
def parse(text: str) -> Requirement:
    """Reads one requirement, or raises ValueError with the cause."""
    text = text.strip()
    if text.startswith("-") or "\n" in text:
        raise ValueError(f"{text!r} is not one requirement; pip's options are not read here")
    if located := _located(text):
        return located
    try:
        parsed = Pep508(text)
    except InvalidRequirement as error:
        corrected = re.sub(r"(?<![=<>!~])=(?!=)|\s+(?=\d)", "==", text, count=1)
        hint = (
            f"; did you mean {corrected!r}?"
            if corrected != text and _valid(corrected)
            else f": {error}".splitlines()[0]
        )
        raise ValueError(f"{text!r} is not a valid requirement{hint}") from error
    if parsed.url:
        raise ValueError(f"{text!r} is not a valid requirement: start the path with ./ or give a whole URL")
    extras_text = f"[{','.join(sorted(parsed.extras))}]" if parsed.extras else ""
    return Requirement(
        text, canonicalize_name(parsed.name), extras_text, str(parsed.specifier), str(parsed.marker or "")
    )


def _located(text: str) -> Requirement | None:
    """Reads a requirement that is an address or a path; gives None for any other."""
    location, marker = _split_marker(text)
    if named := NAMED_LOCATION.fullmatch(location):
        if not _valid(named[1]):
            raise ValueError(f"{text!r} is not a valid requirement: {named[1].strip()!r} is no name with extras")
        # The extras stay as written: they are part of a row's definition.
        name, extras = str(canonicalize_name(Pep508(named[1]).name)), "".join(named[1].rstrip().partition("[")[1:])
        location = named[2]
    elif re.match(r"[./~]|[\w+]+://|[\w.-]+/", location) or FRAGMENT.split(location)[0].endswith(ARCHIVES):
        last = re.search(r"\[[\w, .-]*\]$", location)
        name, extras = "", last[0] if last else ""
        location = location.removesuffix(extras)
    else:
        return None
    found = Requirement(text, name, extras, marker=marker)
    if location.startswith("file://"):
        found = replace(found, path=unquote(urlsplit(location).path), fragment=urlsplit(location).fragment)
    elif "://" not in location and not location.startswith("$"):
        path, fragment, *_ = *FRAGMENT.split(location, maxsplit=1), ""
        found = replace(found, path=path, fragment=fragment)
    else:
        egg = re.search(r"[#&]egg=([\w.-]+)", location)
        found = replace(found, url=location, name=name or (canonicalize_name(egg[1]) if egg else ""))
    _check_location(found)
    return found


def _split_marker(text: str) -> tuple[str, str]:
    """An address or a path may hold a semicolon too."""
    for semicolon in re.finditer(";", text):
        with contextlib.suppress(InvalidMarker):
            return text[: semicolon.start()].rstrip(), str(Marker(text[semicolon.end() :].strip()))
    if broken := re.search(r"(?:\s;|;\s)(.*)", text):
        raise ValueError(f"{text!r} is not a valid requirement: {broken[1].strip()!r} is no environment marker")
    return text, ""


def _check_location(found: Requirement) -> None:
    if found.file_name.endswith(".whl") and "${" not in found.file_name:
        try:
            parse_wheel_filename(found.file_name)
        except InvalidWheelFilename:
            raise ValueError(f"{found.text!r} does not end in a wheel's whole file name") from None
    elif found.file_name.endswith(".whl") and found.file_name.count("-") < 4:
        raise ValueError(f"{found.text!r} does not end in a wheel's whole file name")
    if found.sha256 is not None and found.git:
        raise ValueError(f"{found.text!r}: a git repository has no sha256; name a commit instead")
    if found.sha256 is not None and not re.fullmatch(r"[0-9a-fA-F]{64}|\$\{\w+\}", found.sha256):
        raise ValueError(f"{found.text!r}: a sha256 has 64 hexadecimal digits")


def _valid(text: str) -> bool:
    try:
        Pep508(text)
    except InvalidRequirement:
        return False
    return True
