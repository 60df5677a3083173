"""The user's files that a result depends on: a checkout's content, a workload's imports."""

import ast
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from zeromatrix.base.files import digest
from zeromatrix.base.git import git, top_level

NOT_SOURCE = re.compile(r"(^|/)(\.git|\.nox|\.venv|__pycache__|\.\w+_cache|[^/]+\.egg-info)(/|$)|^(build|dist)/")
RUN_FOLDER = re.compile(r"(.+?)/runs/\d{8}T\d{6}")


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


def _walk(folder: Path) -> Iterator[str]:
    for parent, folders, files in os.walk(folder):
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
        if path.suffix == ".py":  # the same program, however the editor saved it
            return hashlib.sha256(path.read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")).hexdigest()
        total = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                total.update(block)
        return total.hexdigest()
    except OSError:
        return "unreadable"


def content_digest(path: Path, excluded: Iterable[Path] = ()) -> str:
    if not path.is_dir():
        return file_digest(path)
    return digest({name: file_digest(path / name) for name in checkout_files(path, excluded)})


def imported_files(module: Path) -> set[Path]:
    """`module`, and every file of its folder that it imports, directly or not."""
    found: set[Path] = set()
    waiting = [module]
    while waiting:
        file = waiting.pop()
        if file in found or not file.is_file():
            continue
        found.add(file)
        for base in _import_targets(file, module.parent):
            waiting += [base.with_name(f"{base.name}.py"), base / "__init__.py"]
    return found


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


class Contents:
    """Digests of files and checkouts. Each is read once, so make a new one wherever they may have changed."""

    def __init__(self, root: Path, not_source: list[Path]) -> None:
        self.root, self.not_source = root, not_source
        self._digests: dict[Path, str] = {}

    def of(self, path: Path | str) -> str:
        """`path` may be relative to matrix.yaml."""
        path = self.root / Path(path).expanduser()
        if path not in self._digests:
            self._digests[path] = content_digest(path.resolve() if path.exists() else path, self.not_source)
        return self._digests[path]
