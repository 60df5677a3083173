"""The files that teams keep their pins in: requirements.txt as pip reads it, and the way to the lock files."""

import os
import re
from dataclasses import dataclass, replace
from optparse import Values
from pathlib import Path
from typing import NamedTuple

from zeromatrix.base.errors import UsageError
from zeromatrix.base.files import read_user_text
from zeromatrix.base.secrets import mask
from zeromatrix.matrix import requirements
from zeromatrix.matrix.packages import Package, PipOptions

MAX_MB = 16
OPTION = re.compile(r"(-r|--requirement|-c|--constraint)[\s=]*(\S.*)")
LOCK_FILE = re.compile(r"(.*[./_-])?(pylock([._-][^/]*)?\.toml|uv([._-][^/]*)?\.lock)")
OTHER_TOOLS = ("poetry.lock", "pdm.lock", "Pipfile", "Pipfile.lock", "pyproject.toml", "environment.yml", "setup.py")

_read: set[str] = set()


class Reference(NamedTuple):
    path: str
    constraint: bool = False


@dataclass(frozen=True)
class Listing:
    packages: tuple[Package, ...]
    # The file itself, and those that it includes.
    files: tuple[Path, ...]


def reference(entry: str) -> Reference | None:
    """The file that an entry of `install` names, if it names one."""
    entry = entry.strip()
    if option := OPTION.fullmatch(entry):
        return Reference(option[2].strip("'\""), option[1] in ("-c", "--constraint"))
    is_file = LOCK_FILE.fullmatch(entry) or entry.endswith(".txt")
    return Reference(entry) if is_file and not re.search(r"://|\s@", entry) else None


def read(named: Reference, root: Path) -> Listing:
    """Paths in the result are relative to `root`, which is where pip would be run."""
    path = _located(named.path, root, "")
    if path.name in OTHER_TOOLS:
        raise UsageError(f"{named.path}: only requirements.txt, pylock.toml and uv.lock are read; export it to one")
    if LOCK_FILE.fullmatch(path.name):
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
    packages = tuple(replace(package, options=reader.options) for package in reader.packages)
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


class _Reader:
    def __init__(self, root: Path) -> None:
        self._root = root
        self.packages: list[Package] = []
        self.files: list[Path] = []
        self.options = PipOptions()

    def add(self, text: str, including: tuple[Path, ...], constraint: bool) -> None:
        # Not pip's whole reader: that fills in ${VAR}, which must stay out of a row's definition.
        from pip._internal.req import req_file

        path = including[-1]
        self.files.append(path)
        for number, line in req_file.ignore_comments(req_file.join_lines(enumerate(text.splitlines(), 1))):
            where = f"{os.path.relpath(path, self._root)}:{number}: "
            if re.match(r"<{7}|={7}|>{7}", line):
                raise UsageError(f"{where}an unresolved merge conflict")
            try:
                wanted, said = req_file.get_line_parser(None)(line.replace("\t", " "))
                if wanted or said.editables:
                    self._add_package(wanted or said.editables[0], said, constraint)
            except (req_file.OptionParsingError, ValueError) as error:
                cause = str(getattr(error, "msg", error)).strip().splitlines()[-1].rpartition("error: ")[2]
                raise UsageError(f"{where}{mask(cause)}") from None
            if wanted or said.editables:
                continue
            self._add_options(said, path.parent)
            for written in (said.requirements or said.constraints)[:1]:
                inner = _located(written, path.parent, where)
                if inner.resolve() in map(Path.resolve, including):
                    raise UsageError(f"{where}{written} includes itself")
                self.add(read_user_text(inner, MAX_MB), (*including, inner), not said.requirements)

    def _add_package(self, text: str, said: Values, constraint: bool) -> None:
        if getattr(said, "config_settings", None) or getattr(said, "global_options", None):
            raise ValueError("a requirement's own build options are not taken; build its wheel, and name that")
        if said.editables and not re.match(r"[./~]|.*://|.*\s@", text):
            text = f"./{text}"
        hashes = tuple(f"{name}:{value}" for name, values in (said.hashes or {}).items() for value in values)
        self.packages.append(Package(requirements.parse(text), constraint=constraint, hashes=hashes))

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
