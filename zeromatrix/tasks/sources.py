"""The user's files that a result depends on: a checkout's content, a workload's imports."""

import ast
import functools
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from zeromatrix.base.files import digest
from zeromatrix.base.git import git, ignored, repository, top_level
from zeromatrix.model.records import Input
from zeromatrix.protocol.state import source_digest

NOT_SOURCE = re.compile(r"(^|/)(\.git|\.nox|\.venv|__pycache__|\.\w+_cache|[^/]+\.egg-info)(/|$)|^(build|dist)/")
RUN_FOLDER = re.compile(r"(.+?)/runs/\d{8}T\d{6}")
LOG_FILE = re.compile(r"\.(log(\.\d+)?|out|err)$|(^|/)(log\.txt|events\.out\.tfevents\.[^/]*)$")


def checkout_files(folder: Path, excluded: Iterable[Path] = ()) -> list[str]:
    """What git tracks or would track, without build products and zeromatrix's own files."""
    names = _git_files(folder) if top_level(folder) else []
    names = [name for name in names or _walk(folder) if not NOT_SOURCE.search(name)]
    outside = {path.relative_to(folder).as_posix() for path in excluded if path.is_relative_to(folder)}
    outside |= {found[1] for name in names if (found := RUN_FOLDER.match(name))}
    prefixes = tuple(f"{name}/" for name in outside)
    return sorted(name for name in set(names) if name not in outside and not name.startswith(prefixes))


def _git_files(folder: Path) -> list[str]:
    names = []
    for name in filter(None, git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")):
        path = folder / name
        if path.is_symlink() or path.is_file():
            names.append(name)
        elif (path / ".git").exists():  # a submodule
            names += [f"{name.rstrip('/')}/{inner}" for inner in _git_files(path)]
    return names


def _walk(folder: Path, follow_links: bool = False) -> Iterator[str]:
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=follow_links):
        if (real := os.path.realpath(parent)) in seen:  # a link to a folder above
            folders.clear()
            continue
        seen.add(real)
        links = [name for name in folders if Path(parent, name).is_symlink()]
        folders[:] = [
            name
            for name in folders
            if not NOT_SOURCE.match(f"/{name}") and not Path(parent, name, "pyvenv.cfg").exists()
        ]
        yield from (Path(parent, name).relative_to(folder).as_posix() for name in files + links)


def file_digest(path: Path) -> str:
    try:
        if path.is_symlink() and not path.is_file():
            return os.readlink(path)
        if path.suffix == ".py":
            return source_digest(path.read_bytes())
        total = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                total.update(block)
        return total.hexdigest()
    except OSError:
        return "unreadable"


def _stray_logs(checkout: Path, names: Iterable[str]) -> set[str]:
    """Logs that are no part of the package: git doesn't track them, and they lie in no folder with Python code."""
    logs = {name for name in names if LOG_FILE.search(name)}
    if logs and top_level(checkout):
        logs -= set(git(checkout, "ls-files", "-z", "--cached").split("\0"))
    return {name for name in logs if not any(any((checkout / each).glob("*.py")) for each in Path(name).parents[:-1])}


def imported_files(module: Path, folder: Path | None = None) -> set[Path]:
    """`module`, and every file of `folder`, by default its own, that it imports, directly or not."""
    found: set[Path] = set()
    waiting = [module]
    while waiting:
        file = waiting.pop()
        if file in found or not file.is_file():
            continue
        found.add(file)
        for base in _import_targets(file, folder or module.parent):
            waiting += [base.with_name(f"{base.name}.py"), base / "__init__.py"]
    return found


def imported_names(file: Path) -> set[str]:
    """The top-level names that `file` imports."""
    return {each.name for each in _import_targets(file, file.parent) if each.parent == file.parent}


def _import_targets(file: Path, folder: Path) -> Iterator[Path]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError, RecursionError, OSError):
        return  # the probe names the fault
    for node in ast.walk(tree):
        start, names = folder, []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = file.parents[min(node.level, len(file.parents)) - 1] if node.level else folder
            names = [f"{node.module or ''}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            names = [arg.value for arg in node.args[:1] if isinstance(arg, ast.Constant) and isinstance(arg.value, str)]
        for name in names:
            parts = [part for part in name.split(".") if part.isidentifier()]
            yield from (start.joinpath(*parts[:length]) for length in range(1, len(parts) + 1))


def file_inputs(workload: str, root: Path, digests: Mapping[Path, str]) -> list[Input]:
    """Files that a run has read. Every checkout has a project file; a local one is compared only where it exists."""
    local = ignored(root, digests)
    return [
        Input(
            workload=workload,
            kind="project file" if path.is_relative_to(repository(root)) and path not in local else "local file",
            name=os.path.relpath(path, root),
            digest=found,
        )
        for path, found in sorted(digests.items())
        if path.exists()
    ]


def _name_from(file: Path, base: Path, other_base: Path) -> str:
    return os.path.relpath(file, base if file.is_relative_to(base) else other_base)


class Contents:
    """Digests of files and checkouts. Each is read once, so make a new one wherever they may have changed."""

    def __init__(self, root: Path, not_source: list[Path]) -> None:
        self.root, self.not_source = root, not_source
        self._digests: dict[Path, str] = {}
        # For each folder, and whether it was read as a package, the files that count.
        self._listings: dict[tuple[Path, bool], list[str]] = {}
        self.of: Callable[[Path], str] = functools.cache(lambda path: self._content(path, as_package=False))
        self.of_package: Callable[[Path], str] = functools.cache(lambda path: self._content(path, as_package=True))
        self.imported_by = functools.cache(imported_files)
        self._ignored = functools.cache(self._ignored_in)
        self._name = functools.cache(_name_from)

    def _content(self, path: Path, as_package: bool) -> str:
        if not path.is_dir():
            return self._of_file(path)
        names = checkout_files(path, self.not_source)
        logs = _stray_logs(path, names) if as_package else set()
        counted = self._listings[path, as_package] = [name for name in names if name not in logs]
        return digest({name: self._of_file(path / name) for name in counted})

    def _of_file(self, path: Path) -> str:
        if path not in self._digests:
            self._digests[path] = file_digest(path)
        return self._digests[path]

    def changed_since(self, earlier: "Contents") -> list[str]:
        """Of what both have read, the files that have changed, come or gone."""
        paths = {path for path, found in self._digests.items() if earlier._digests.get(path, found) != found}
        for key, names in self._listings.items():
            paths |= {key[0] / name for name in set(names) ^ set(earlier._listings.get(key, names))}
        return sorted(os.path.relpath(path, self.root) for path in paths)

    def named(self, files: Iterable[Path], base: Path, other_base: Path) -> dict[str, str]:
        """Each file's digest under its path from `base`, or from `other_base` if it lies elsewhere."""
        return {self._name(file, base, other_base): self.of(file) for file in files}

    def of_ignored(self, folders: Iterable[Path]) -> str:
        """A digest of the files in `folders` that `of` leaves out; empty if there are none."""
        files = {file for folder in folders for file in self._ignored(folder)}
        return digest(self.named(files, self.root, self.root)) if files else ""

    def _ignored_in(self, folder: Path) -> list[Path]:
        counted = set(checkout_files(folder, self.not_source))
        every = (folder / name for name in _walk(folder, follow_links=True) if name not in counted)
        return [file for file in every if file.is_file() and not any(map(file.is_relative_to, self.not_source))]
