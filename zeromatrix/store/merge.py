"""Merges run folders: each row comes from the newest run of its key that is still current."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from zeromatrix.base.files import read_json
from zeromatrix.cells import inputs
from zeromatrix.cells.definition import Definitions
from zeromatrix.cells.project import Project
from zeromatrix.kinds import kind_of
from zeromatrix.model.records import Absence, Key, Result, Row
from zeromatrix.store import runs
from zeromatrix.store.losses import Losses
from zeromatrix.store.runs import Run, Unreadable
from zeromatrix.tasks.task import Session, Task

# How far the clocks of two machines may differ.
CLOCK_SLACK_SECONDS = 300


@dataclass
class Merged:
    folder: Path
    results: dict[Key, Result] = field(default_factory=dict)
    # Every stored row of a key, oldest first, whatever its definition.
    history: dict[Key, list[Row]] = field(default_factory=dict)
    # The trials that have run, but are out of date.
    stale_trials: dict[Key, Result] = field(default_factory=dict)
    unreadable: list[Unreadable] = field(default_factory=list)
    runs: dict[str, Run] = field(default_factory=dict)
    # Where each derived file was written, once it has been.
    files: dict[str, Path] = field(default_factory=dict)

    @property
    def rows(self) -> list[Row]:
        return [result.row for result in self.results.values()]

    def log(self, row: Row) -> Path | None:
        return self.runs[row.run].folder / "log.txt" if row.run in self.runs else None

    def stored_results(self, key: Key) -> Iterator[Result]:
        """Every run of a key that can be read, the newest first, whatever its definition."""
        for row in reversed(self.history.get(key, [])):
            with contextlib.suppress(*runs.READ_ERRORS):
                yield self.runs[row.run].result(row)

    def environment(self, row: Row) -> dict[str, Any]:
        stored = read_json(self.runs[row.run].folder / "environment.json") if row.run in self.runs else {}
        return dict(stored.get(row.workload, {}))


def read_runs(folder: Path) -> Merged:
    import pandas as pd  # slow to import, and needed only here

    merged = Merged(folder)
    rows: list[Row] = []
    for run in map(runs.read, runs.folders(folder)):
        if isinstance(run, Unreadable):
            merged.unreadable.append(run)
        else:
            rows += run.rows
            merged.runs |= {row.run: run for row in run.rows}
    frame = pd.DataFrame([(row.started, row.run) for row in rows], columns=["started", "run"])
    history = defaultdict(list)
    for position in frame.sort_values(["started", "run"]).index:
        history[rows[position].key].append(rows[position])
    merged.history = dict(history)
    return merged


class _Chooser:
    """Finds the run that gives a key its row. An older pass never stands in for a run that may be newer."""

    def __init__(self, merged: Merged) -> None:
        self._merged, self._losses = merged, Losses(merged.folder)
        self._present = runs.now(CLOCK_SLACK_SECONDS)

    def choose(self, key: Key, task: Task | None = None, definitions: Definitions | None = None) -> Result:
        history = self._merged.history.get(key, [])
        if not history:
            return self._unless_lost(Result(Row.of(key, "skipped")))
        rows, changed = history, _never_changed
        if task and definitions:
            definition = definitions.of(task)
            rows = [row for row in history if (row.base_definition or row.definition) == definition]
            changed = lambda result: inputs.changed(task, result.inputs, definitions.contents)  # noqa: E731
        result = self._newest_current(rows, changed) if rows else _out_of_date(history[-1], "its definition")
        if result.row.definition and not result.row.absence:
            result = task.judged(result) if task else kind_of(result.row).as_stored(result)
        return self._unless_lost(self._unless_misdated(result, rows))

    def _newest_current(self, rows: Sequence[Row], changed: Callable[[Result], str]) -> Result:
        overtaken = {name for row in rows for name in self._merged.runs[row.run].after}
        stale: Result | None = None
        for row in reversed([row for row in rows if row.run not in overtaken] or rows):
            run = self._merged.runs[row.run]
            if stale and run.format == 1:  # format 1 stored no inputs, so it can't be shown to be current
                break
            try:
                result = run.result(row)
            except runs.READ_ERRORS as error:
                damaged = replace(runs.unreadable(run.folder, error), session=row.key.session, started=row.started)
                if damaged not in self._merged.unreadable:
                    self._merged.unreadable.append(damaged)
                return _error(row, str(damaged))
            if not (what := changed(result)):
                return result
            stale = stale or _out_of_date(row, what)
        assert stale is not None
        return stale

    def _unless_misdated(self, result: Result, rows: Sequence[Row]) -> Result:
        """Of two runs, one dated in the future may be either the older or the newer."""
        row = result.row
        if len(rows) < 2 or rows[-1].started <= self._present or row.absence:
            return result
        ahead = rows[-1]
        if row.status == "passed" and row.run and ahead.run in self._merged.runs[row.run].after:
            return result
        advice = "fix the clock of the machine that made it, and remove its folder"
        return _error(
            row, f"the run {ahead.run} is dated in the future, so which run is the newest can't be told; {advice}"
        )

    def _unless_lost(self, result: Result) -> Result:
        row = result.row
        loss = self._losses.of(row.key)
        if loss and loss.started > row.started:
            return _error(row, str(loss))
        for folder in reversed(self._merged.unreadable):
            # A folder whose session can't be read may hold a newer run of any row.
            concerned = folder.session == row.key.session or (
                not folder.session and row.status in ("passed", "xfailed")
            )
            if concerned and folder.started >= row.started and folder.folder.name not in self._before(row):
                return _error(row, str(folder))
        return result

    def _before(self, row: Row) -> Sequence[str]:
        return self._merged.runs[row.run].after if row.run else ()


def _never_changed(result: Result) -> str:
    return ""


def _error(row: Row, cause: str) -> Result:
    return Result(Row.of(row.key, "error", error=cause, trial=row.trial, base_stack=row.base_stack))


def _out_of_date(row: Row, what: str) -> Result:
    stale = _error(row, f"out of date: {what} has changed since it last ran")
    return stale.with_row(absence=Absence.OUT_OF_DATE, run=row.run, started=row.started, definition=row.definition)


def as_stored(folder: Path) -> Merged:
    """The newest row of every key, for a folder without its matrix.yaml."""
    merged = read_runs(folder)
    chooser = _Chooser(merged)
    merged.results = {key: chooser.choose(key) for key in sorted(merged.history, key=lambda key: key.order)}
    return merged


def merge(project: Project, expected: Sequence[Session] = ()) -> Merged:
    """A row of an `expected` session is `error` if it has no result."""
    merged, definitions = read_runs(project.results), Definitions(project)
    chooser = _Chooser(merged)
    required = {task.key for session in expected for task in project.tasks(session)}
    trials = defaultdict(list)
    for key in sorted(merged.history, key=lambda key: key.order):
        if (row := merged.history[key][-1]).trial:
            trials[row.base_key].append(key)
    for task in project.all_tasks():
        key = task.key
        if key in merged.history or key in required or not task.optional:
            result = chooser.choose(key, task, definitions)
            if result.row.status == "skipped" and key in required:
                result = _error(result.row, "missing: its job left no result").with_row(absence=Absence.MISSING)
            merged.results[key] = result
        for trial in trials[key]:
            result = chooser.choose(trial, task, definitions)
            (merged.stale_trials if result.row.absence else merged.results)[trial] = result
    return merged


def add_history(merged: Merged, folder: Path) -> None:
    """Earlier runs for the charts; they never give a row."""
    for key, rows in read_runs(folder).history.items():
        by_run = {row.run: row for row in (*rows, *merged.history.get(key, []))}
        merged.history[key] = sorted(by_run.values(), key=lambda row: (row.started, row.run))


def reusable(merged: Merged, project: Project, task: Task) -> Iterator[Result]:
    """The stored runs of a task that are current and came to a result, the newest first. It need be in no matrix."""
    definitions = Definitions(project)
    definition = definitions.of(task)
    for result in merged.stored_results(task.key):
        if result.row.definition == definition and not inputs.changed(task.base(), result.inputs, definitions.contents):
            judged = task.judged(result)
            if judged.row.status not in ("error", "skipped"):
                yield judged
