"""Merges the run folders and writes every derived file."""

import contextlib
import fcntl
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from zeromatrix.base.errors import UsageError
from zeromatrix.base.files import write_whole
from zeromatrix.cells.project import Project
from zeromatrix.pages import badges, features, html, junit, markdown, tables
from zeromatrix.store.merge import Merged, add_history, merge
from zeromatrix.tasks.task import Session
from zeromatrix.verdict import baseline
from zeromatrix.verdict.check import check
from zeromatrix.verdict.rules import Verdict


@contextlib.contextmanager
def _one_writer(folder: Path) -> Iterator[None]:
    """Keeps a slow merge from overwriting a later one. Locking the folder itself leaves no file in it."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # NFS refuses; each file is still written whole
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _against_baseline(project: Project, merged: Merged, expected: Sequence[Session]) -> Verdict | str | None:
    if not baseline.path_of(project).exists():
        return None
    try:
        return check(project, [session.name for session in expected], merged)
    except UsageError as error:
        return str(error).replace(f"{project.results}/", "")


def publish(project: Project, expected: Sequence[Session] = (), history: Path | None = None) -> Merged:
    with _one_writer(project.results):
        merged = merge(project, expected)
        if history:
            add_history(merged, history)
        files = tables.render(merged) | badges.render(merged) | features.scripts(list(merged.results.values()))
        files |= {
            "matrix.md": markdown.render(merged),
            "junit.xml": junit.render(merged),
            "index.html": html.render(merged, _against_baseline(project, merged, expected)),
        }
        for name, text in files.items():
            path = project.results / name
            if not path.is_file() or path.read_bytes() != text.encode(errors="backslashreplace"):
                write_whole(path, text)
        for badge in (project.results / "badges").glob("*"):
            if badge.suffix in (".svg", ".json") and f"badges/{badge.name}" not in files:
                badge.unlink()
        for script in (project.results / features.FOLDER).glob("*/*.py"):
            if script.relative_to(project.results).as_posix() not in files:
                script.unlink()
    return merged
