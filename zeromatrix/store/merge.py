"""Merges run folders: each row comes from the newest run of its key and present definition."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from zeromatrix.base.files import read_json
from zeromatrix.cells import known_failures
from zeromatrix.cells.definition import Definitions
from zeromatrix.cells.project import Project
from zeromatrix.model.records import Key, Result, Row
from zeromatrix.store import runs
from zeromatrix.store.runs import Run, Unreadable
from zeromatrix.tasks.task import Session, Task

OUT_OF_DATE = "out of date: its definition has changed since it last ran"
MISSING = "missing: its job left no result"


@dataclass
class Merged:
    folder: Path
    results: dict[Key, Result] = field(default_factory=dict)
    # Every stored row of a key, oldest first, whatever its definition.
    history: dict[Key, list[Row]] = field(default_factory=dict)
    unreadable: list[Unreadable] = field(default_factory=list)
    locations: dict[str, Path] = field(default_factory=dict)

    @property
    def rows(self) -> list[Row]:
        return [result.row for result in self.results.values()]

    def log(self, row: Row) -> Path | None:
        return self.locations[row.run] / "log.txt" if row.run in self.locations else None

    def environment(self, row: Row) -> dict[str, Any]:
        stored = read_json(self.locations[row.run] / "environment.json") if row.run in self.locations else {}
        return dict(stored.get(row.workload, {}))

    def doubts(self, rows: Sequence[Row]) -> list[Unreadable]:
        """Unreadable folders of no known session that may hold a newer result than one of `rows`."""
        oldest = min((row.started for row in rows if row.started), default="")
        return [folder for folder in self.unreadable if not folder.session and folder.started > oldest]


class _Stored:
    def __init__(self, folder: Path) -> None:
        import pandas as pd  # slow to import, and needed only here

        self.merged = Merged(folder)
        rows: list[Row] = []
        self._runs: dict[str, Run] = {}
        for found in map(runs.read, runs.folders(folder)):
            if isinstance(found, Unreadable):
                self.merged.unreadable.append(found)
                continue
            rows += found.rows
            self._runs |= {row.run: found for row in found.rows}
        self.merged.locations = {name: run.folder for name, run in self._runs.items()}
        frame = pd.DataFrame(
            [(str(row.key), row.base_definition or row.definition, row.started, row.run) for row in rows],
            columns=["key", "definition", "started", "run"],
        ).sort_values(["started", "run"])
        history = defaultdict(list)
        for position in frame.index:
            history[rows[position].key].append(rows[position])
        self.merged.history = dict(history)
        newest = [rows[position] for position in frame.drop_duplicates(["key", "definition"], keep="last").index]
        self.newest = {(row.key, row.base_definition or row.definition): row for row in newest}

    def add(self, key: Key, row: Row | None, task: Task | None = None) -> None:
        result = Result(row or Row.of(key, "skipped"))
        if row is not None and row.run in self._runs and row.error != OUT_OF_DATE:
            try:
                result = self._runs[row.run].result(row)
            except runs.READ_ERRORS as error:
                damaged = runs.unreadable(self._runs[row.run].folder, error)
                self.merged.unreadable.append(replace(damaged, session=key.session, started=row.started))
        # An older "passed" must not stand in for a newer run that can't be read.
        for folder in self.merged.unreadable:
            if folder.session == key.session and folder.started >= result.row.started:
                result = Result(Row.of(key, "error", error=str(folder), trial=result.row.trial))
        self.merged.results[key] = known_failures.judged(result, task.stack) if task and result.row.run else result


def as_stored(folder: Path) -> Merged:
    """The newest row of every key, for a folder without its matrix.yaml."""
    stored = _Stored(folder)
    for key in sorted(stored.merged.history, key=lambda key: key.order):
        stored.add(key, stored.merged.history[key][-1])
    return stored.merged


def merge(project: Project, expected: Sequence[Session] = ()) -> Merged:
    """A row of an `expected` session is `error` if it has no result."""
    stored, definitions = _Stored(project.results), Definitions(project)
    history = stored.merged.history
    required = {task.key for session in expected for task in project.tasks(session)}
    trials = defaultdict(list)
    for key in sorted((key for key in history if "+" in key.stack), key=lambda key: key.order):
        trials[key._replace(stack=key.stack.partition("+")[0])].append(key)
    for task, optional in _tasks(project):
        key = task.key
        if key in history:
            stored.add(key, stored.newest.get((key, definitions.of(task))) or _out_of_date(history[key][-1]), task)
        elif key in required:
            stored.add(key, Row.of(key, "error", error=MISSING))
        elif not optional:
            stored.add(key, None)
        for trial in trials[key]:
            if row := stored.newest.get((trial, definitions.of(task))):
                stored.add(trial, row, task)
    return stored.merged


def _tasks(project: Project) -> Iterator[tuple[Task, bool]]:
    """Each task, and whether it has a row only once it has run."""
    workloads = project.matrix.workloads
    for session in project.sessions:
        for task in project.tasks(session, list(workloads)):
            yield task, task.workload is not None and not task.workload.default


def _out_of_date(row: Row) -> Row:
    return Row.of(row.key, "error", error=OUT_OF_DATE, run=row.run, started=row.started, definition=row.definition)


def add_history(merged: Merged, folder: Path) -> None:
    """Earlier runs for the charts; they never give a row."""
    for key, rows in _Stored(folder).merged.history.items():
        by_run = {row.run: row for row in (*rows, *merged.history.get(key, []))}
        merged.history[key] = sorted(by_run.values(), key=lambda row: (row.started, row.run))
