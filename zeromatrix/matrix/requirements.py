"""A pip requirement in any of its forms: pin, wheel URL, git address or local path."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement
from packaging.requirements import Requirement as Pep508
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

NAMED_LOCATION = re.compile(r"([A-Za-z0-9][\w.-]*)(\[[^\]]*\])?\s*@\s*((?:[\w+]+://|[./~$]).*)")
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

    @property
    def pin(self) -> str:
        """The one version asked for, if there is one."""
        if self.location.endswith(".whl"):
            return unquote(self.location.rpartition("/")[2]).split("-")[1]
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

    def package(self, root: Path) -> str:
        """The name; for a bare address or path, the best guess at it."""
        if self.name:
            return self.name
        if self.git:
            return canonicalize_name(self.git[0].rstrip("/").rpartition("/")[2].removesuffix(".git"))
        if self.url or not self.local(root).is_dir():
            return canonicalize_name(re.split(r"-\d", unquote(self.location).rpartition("/")[2])[0])
        for file, pattern in (
            ("pyproject.toml", r"^\[project\].*?^name\s*=\s*[\"']([\w.-]+)"),
            ("setup.py", r"\bsetup\(.*?\bname\s*=\s*[\"']([\w.-]+)"),
            ("setup.cfg", r"^name\s*=\s*([\w.-]+)"),
        ):
            path = self.local(root) / file
            if path.is_file() and (found := re.search(pattern, path.read_text("utf-8", "replace"), re.M | re.S)):
                return canonicalize_name(found[1])
        return canonicalize_name(self.local(root).name)

    def allows(self, version: str) -> bool:
        return SpecifierSet(self.specifier).contains(version, prereleases=True)


def is_address(source: str) -> bool:
    return "://" in source or source.startswith("git@")


@functools.cache
def parse(text: str) -> Requirement:
    """Raises ValueError with the cause."""
    text = text.strip()
    if text.startswith("-") or "\n" in text:
        raise ValueError(f"{text!r} is not one requirement; pip's options are not read here")
    if named := NAMED_LOCATION.fullmatch(text):
        return _located(text, canonicalize_name(named[1]), named[2] or "", named[3])
    if text.startswith((".", "/", "~")) or re.match(r"[\w+]+://|[\w.-]+/", text) or text.endswith(ARCHIVES):
        extras = re.search(r"\[[\w, .-]*\]$", text)
        return _located(text, "", extras[0] if extras else "", text[: extras.start()] if extras else text)
    try:
        parsed = Pep508(text)
    except InvalidRequirement as error:
        mended = re.sub(r"(?<![=<>!~])=(?!=)|\s+(?=\d)", "==", text, count=1)
        hint = f"; did you mean {mended!r}?" if mended != text and _valid(mended) else f": {error}".splitlines()[0]
        raise ValueError(f"{text!r} is not a valid requirement{hint}") from error
    if parsed.url:
        raise ValueError(f"{text!r} is not a valid requirement: start the path with ./ or give a whole URL")
    extras_text = f"[{','.join(sorted(parsed.extras))}]" if parsed.extras else ""
    return Requirement(
        text, canonicalize_name(parsed.name), extras_text, str(parsed.specifier), str(parsed.marker or "")
    )


def _located(text: str, name: str, extras: str, location: str) -> Requirement:
    if location.endswith(".whl") and location.rpartition("/")[2].count("-") < 4:
        raise ValueError(f"{text!r} does not end in a wheel's whole file name")
    if location.startswith("file://"):
        return Requirement(text, name, extras, path=unquote(urlsplit(location).path))
    if "://" not in location and not location.startswith("$"):
        return Requirement(text, name, extras, path=location)
    urlsplit(location)  # raises for a malformed address
    if egg := re.search(r"[#&]egg=([\w.-]+)", location):
        name = name or canonicalize_name(egg[1])
    return Requirement(text, name, extras, url=location)


def _valid(text: str) -> bool:
    try:
        Pep508(text)
    except InvalidRequirement:
        return False
    return True
