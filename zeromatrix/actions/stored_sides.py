"""A stored row as one side of an experiment."""

import functools

from zeromatrix.actions.run import Options, plan
from zeromatrix.base.errors import UsageError
from zeromatrix.cells.definition import Definitions
from zeromatrix.cells.project import Project
from zeromatrix.experiments.spec import RunSpec, Side, StoredSide
from zeromatrix.kinds.training import TrainingTask
from zeromatrix.model.records import Result, Row
from zeromatrix.store.merge import Merged


def stored_run(result: Result, store: Merged, project: Project | None) -> RunSpec:
    """With a project, the control runs that the store lacks are made."""
    runnable = functools.cache(lambda: _runnable(project, store, result.row) if project else None)
    return RunSpec(StoredSide(result, store, runnable))


def _runnable(project: Project, store: Merged, row: Row) -> Side | None:
    """None unless the matrix still has that row's cell as it was."""
    swaps = store.environment(row).get("with", [])
    options = Options([row.workload], swaps, trial="bisect" if row.trial == "bisect" else "with")
    try:
        (task,) = plan(project, project.select([row.base_key.session]), options)[0].tasks
    except UsageError:
        return None
    if isinstance(task, TrainingTask) and Definitions(project).of(task) == row.definition:
        return Side(project, task)
    return None
