"""Merges the run folders and writes every derived file."""

import contextlib
import fcntl
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from zeromatrix.base.errors import UsageError
from zeromatrix.cells.project import Project
from zeromatrix.pages import badges, features, html, junit, markdown, ownership, tables
from zeromatrix.pages.output import Output
from zeromatrix.store import runs
from zeromatrix.store.merge import Merged, add_history, merge
from zeromatrix.tasks.task import Session
from zeromatrix.verdict import baseline
from zeromatrix.verdict.check import check
from zeromatrix.verdict.verdict import Verdict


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


def _stored_scripts(merged: Merged) -> Callable[[Path], bool]:
    """Whether a file is a cause's script as a stored run holds it. Releases wrote those without a checksum."""

    @functools.cache
    def stored() -> set[tuple[Path, str]]:
        written = set()
        for row in (row for key, rows in merged.history.items() if key.column == "features" for row in rows):
            with contextlib.suppress(*runs.READ_ERRORS):
                scripts = features.scripts([merged.runs[row.run].result(row)])
                written |= {(merged.folder / name, text) for name, text in scripts.items()}
        return written

    return lambda path: path.suffix == ".py" and (path, ownership.read(path)) in stored()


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
        output = Output(project.results, _stored_scripts(merged))
        merged.files = {name: output.write(name, text) for name, text in files.items()}
        for folder, pattern in (("badges", "*"), (features.FOLDER, "*/*.py")):
            output.remove_all_but(set(merged.files.values()), folder, pattern)
    output.warn()
    return merged
