"""A task with the project that it runs in, and its result."""

from dataclasses import dataclass

from zeromatrix.actions.run import Options, SessionPlan, run_plan
from zeromatrix.base import interrupts
from zeromatrix.cells.project import Project
from zeromatrix.kinds.runnable import RunnableTask
from zeromatrix.kinds.training import TrainingTask
from zeromatrix.model.records import Result
from zeromatrix.pages.terminal import Terminal
from zeromatrix.store.merge import stored


@dataclass(frozen=True)
class Subject:
    project: Project
    task: TrainingTask


@dataclass(frozen=True)
class Measured(Subject):
    result: Result
    packages: dict[str, str]


def measure(
    project: Project, task: RunnableTask, terminal: Terminal, resolve: bool = False
) -> tuple[Result, dict[str, str]]:
    """Runs and stores it, and gives its result with its packages."""
    rows = run_plan(project, SessionPlan(task.session, [task], []), Options(resolve=resolve), terminal)
    interrupts.check()
    found = stored(project, task)
    return found if found and rows[0].run and found[0].row.run == rows[0].run else (Result(rows[0]), {})
