"""The files that teams keep their pins in: requirements.txt as pip reads it, and the way to the lock files."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from optparse import Values
from pathlib import Path
from typing import NamedTuple

from zeromatrix.base.errors import UsageError
from zeromatrix.base.files import read_user_text
from zeromatrix.base.secrets import mask
from zeromatrix.base.text import one_line
from zeromatrix.matrix import pip_internals, requirements
from zeromatrix.matrix.packages import Package, PipOptions

MAX_MB = 16
# Each is many times what an environment holds.
MOST_ENTRIES, MOST_OPTION_LINES, LONGEST_ENTRY = 20_000, 2_000, 100_000
HASH = re.compile(r"--hash=sha(256|384|512):\w+")
OPTION = re.compile(r"(-r|--requirement|-c|--constraint)[\s=]*(\S.*)")
LOCK_FILE = re.compile(r"(.*[./_-])?(pylock([._-][^/]*)?\.toml|uv([._-][^/]*)?\.lock)")
OTHER_TOOLS = ("poetry.lock", "pdm.lock", "Pipfile", "Pipfile.lock", "environment.yml")
PROJECT_FILE = re.compile(r"((?:.*/)?(?:pyproject(?:[._-][^/]*)?\.toml|setup\.py|setup\.cfg))\s*(?:\[([^\]]*)\])?")

_read: set[str] = set()


class Reference(NamedTuple):
    path: str
    constraint: bool = False
    # A project file's extras and groups.
    extras: tuple[str, ...] = ()


@dataclass(frozen=True)
class Listing:
    packages: tuple[Package, ...]
    # The file itself, and those that it includes.
    files: tuple[Path, ...]


def reference(entry: str) -> Reference | None:
    """The file that an entry of `install` names, if it names one."""
    entry = entry.strip()
    if option := OPTION.fullmatch(entry):
        return named_file(option[2].strip("'\""))._replace(constraint=option[1] in ("-c", "--constraint"))
    is_file = LOCK_FILE.fullmatch(entry) or PROJECT_FILE.fullmatch(entry) or entry.endswith(".txt")
    return named_file(entry) if is_file and not re.search(r"://|\s@", entry) else None


def named_file(text: str) -> Reference:
    project = PROJECT_FILE.fullmatch(text)
    return Reference(project[1], extras=tuple(re.findall(r"[^,\s]+", project[2] or ""))) if project else Reference(text)


def read(named: Reference, root: Path) -> Listing:
    """Paths in the result are relative to `root`, which is where pip would be run."""
    path = _located(named.path, root, "")
    if path.name in OTHER_TOOLS:
        known = "requirements.txt, pyproject.toml, setup.py, pylock.toml and uv.lock"
        raise UsageError(f"{named.path}: only {known} are read; export it to one, or name the environment itself")
    if PROJECT_FILE.fullmatch(path.name):
        from zeromatrix.matrix import pyproject_files  # it imports this module

        if path.suffix == ".toml":
            listing = Listing(pyproject_files.read(path, named.extras, root), (path,))
        else:
            listing = Listing((pyproject_files.own_project(path.parent, named.extras, root),), (path,))
    elif LOCK_FILE.fullmatch(path.name):
        from zeromatrix.matrix import lock_files  # it reads uv's export as a requirements file

        listing = Listing(lock_files.read(path, root), (path,))
    else:
        listing = parse(read_user_text(path, MAX_MB), path, root)
    if named.constraint:
        return replace(listing, packages=tuple(replace(each, constraint=True) for each in listing.packages))
    if all(package.constraint for package in listing.packages):
        raise UsageError(f"{named.path}: it lists no package")
    return listing


def parse(text: str, path: Path, root: Path) -> Listing:
    reader = _Reader(root)
    reader.add(text, (path,), constraint=False)
    listed = reader.packages
    if len(listed) > MOST_ENTRIES:  # below that a repeated line stays, as it is part of stored definitions
        listed = list({id(package): package for package in listed}.values())
    packages = tuple(replace(package, options=reader.options) for package in listed)
    return Listing(packages, tuple(dict.fromkeys(reader.files)))


def _located(written: str, folder: Path, where: str) -> Path:
    if "://" in written:
        raise UsageError(f"{where}{mask(written)} is an address, whose content may change unseen; keep a copy instead")
    path = Path(os.path.normpath(folder / Path(written).expanduser()))
    if not path.is_file():
        raise UsageError(f"{where}no file {written!r}")
    _read.add(os.path.realpath(path))
    return path


def was_read(path: Path) -> bool:
    """Whether this command takes requirements from that file, by whatever name or link."""
    return os.path.realpath(path) in _read


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Each entry with the number of its first line: continued lines are joined, and comments are dropped."""
    parts: list[str] = []
    for number, line in enumerate([*text.replace("\t", " ").splitlines(), ""], 1):
        is_comment = line.lstrip().startswith("#")
        if line.endswith("\\") and not is_comment:
            parts.append(line.strip("\\"))
            continue
        if entry := ("".join(parts) + ("" if is_comment else line)).partition(" #")[0].strip():
            yield number - len(parts), entry
        parts.clear()


def _parsed(line: str, constraint: bool) -> Package | Values:
    """A package, or the options of a line that names none."""
    if re.match(r"<{7}|={7}|>{7}", line):
        raise ValueError("an unresolved merge conflict")
    # Hashes are most of a large file, and pip's parser is slow over them.
    words, hashes = line.split(" "), []
    while len(words) > 1 and (not words[-1] or HASH.fullmatch(words[-1])):
        hashes.append(words.pop().removeprefix("--hash="))
    text, hashes = " ".join(words), [each for each in reversed(hashes) if each]
    if len(text) > LONGEST_ENTRY:
        raise ValueError(f"longer than the limit of {LONGEST_ENTRY} characters")
    if " -" in f" {text}":
        text, said = pip_internals.parse_line(text)
        if not (text or said.editables):
            return said
        if getattr(said, "config_settings", None) or getattr(said, "global_options", None):
            raise ValueError("a requirement's own build options are not taken; build its wheel, and name that")
        text = text or said.editables[0]
        if said.editables and not re.match(r"[./~]|.*://|.*\s@", text):
            text = f"./{text}"
        hashes = [*(f"{name}:{value}" for name, values in (said.hashes or {}).items() for value in values), *hashes]
    return Package(requirements.parse(text), constraint=constraint, hashes=tuple(hashes))


class _Reader:
    """Leaves each `${VAR}` as it stands, so that its value stays out of a row's definition."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.packages: list[Package] = []
        self.files: list[Path] = []
        self.options = PipOptions()
        self._parsed: dict[tuple[str, bool], Package | Values] = {}
        self._option_lines = 0

    def add(self, text: str, including: tuple[Path, ...], constraint: bool) -> None:
        path = including[-1]
        self.files.append(path)
        name = os.path.relpath(path, self._root)
        for number, line in _lines(text):
            try:
                said = self._entry(line, constraint)
            except ValueError as error:
                raise UsageError(f"{name}:{number}: {one_line(str(error))}") from None
            if isinstance(said, Package):
                self.packages.append(said)
                continue
            self._add_options(said, path.parent)
            for written in (said.requirements or said.constraints)[:1]:
                inner = _located(written, path.parent, f"{name}:{number}: ")
                if inner.resolve() in map(Path.resolve, including):
                    raise UsageError(f"{name}:{number}: {written} includes itself")
                self.add(read_user_text(inner, MAX_MB), (*including, inner), not said.requirements)

    def _entry(self, line: str, constraint: bool) -> Package | Values:
        if (line, constraint) not in self._parsed:
            if len(self._parsed) >= MOST_ENTRIES:
                raise ValueError(f"more than the limit of {MOST_ENTRIES} different requirements")
            self._parsed[line, constraint] = _parsed(line, constraint)
        said = self._parsed[line, constraint]
        self._option_lines += not isinstance(said, Package)
        if self._option_lines > MOST_OPTION_LINES:
            raise ValueError(f"more than the limit of {MOST_OPTION_LINES} lines with an option")
        return said

    def _add_options(self, said: Values, folder: Path) -> None:
        formats = {"--no-binary": said.format_control.no_binary, "--only-binary": said.format_control.only_binary}
        flags = [f"{flag}={name}" for flag, names in formats.items() for name in sorted(names)]
        flags += [flag for flag, given in (("--no-index", said.no_index), ("--pre", said.pre)) if given]
        links = [
            os.path.relpath(folder / link, self._root) if "://" not in link and (folder / link).exists() else link
            for link in said.find_links
        ]
        if said.index_url:  # it takes the place of every index before it
            self.options = replace(self.options, index_url=(said.index_url,), extra_index_url=())
        more = PipOptions((), tuple(said.extra_index_urls), tuple(links), tuple(said.trusted_hosts), tuple(flags))
        self.options = PipOptions.joined([self.options, more])
