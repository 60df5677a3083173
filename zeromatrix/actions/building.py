"""A task's environment, for work outside the task's own run."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from zeromatrix.base.log import Log
from zeromatrix.cells.project import Project
from zeromatrix.environment import cache
from zeromatrix.environment.recipe import find_site, make_recipe
from zeromatrix.tasks.task import Task


def environment_of(
    project: Project, task: Task, progress: Callable[[str], None] = lambda _: None
) -> AbstractContextManager[cache.Environment]:
    """Builds or reuses it, with git branches as last resolved. Raises StackFault or CouldNotTell if it can't."""
    recipe = make_recipe(task, find_site(task), project.contents(), Log(), reuse=True)
    return cache.provide(recipe, Log(), progress)
