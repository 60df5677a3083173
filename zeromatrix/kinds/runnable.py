"""What every kind of task adds to a Task: how it is found in a session, and how it runs on a rig."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from zeromatrix.base.errors import CouldNotTell
from zeromatrix.base.log import Log
from zeromatrix.base.text import some
from zeromatrix.matrix.load import Matrix
from zeromatrix.model.records import Result
from zeromatrix.tasks.task import Session, Task

if TYPE_CHECKING:
    from zeromatrix.probing.rig import Rig


class RunnableTask(Task):
    @classmethod
    @abstractmethod
    def tasks(cls, matrix: Matrix, session: Session, workloads: Sequence[str]) -> Sequence["RunnableTask"]:
        """The tasks of this kind in `session`."""

    def prepare(self, versions: Mapping[str, str], log: Log, reuse: bool) -> Path | None:
        """Fetches what it needs beyond its environment, and gives the folder that becomes `Rig.prepared`."""
        return None

    def without(self, packages: Mapping[str, str]) -> "RunnableTask":
        """For an environment that lacks these requirements, by their names, as they can be built only for a GPU."""
        raise CouldNotTell(
            f"{some(list(packages))} can be built only for a GPU, and this run has none; "
            "try a machine that has one, or try it here without that package and the setting that uses it"
        )

    def started(self, run: Callable[["RunnableTask"], "Tried"]) -> "Tried":
        """Has itself run. A subclass may try several ways of starting, and gives the one that stands."""
        return run(self)

    @abstractmethod
    def run(self, rig: "Rig") -> Result:
        """Plans the probe's jobs, and reads what they report."""


class Tried(NamedTuple):
    # With what its run has shown, such as its launcher's ranks.
    task: RunnableTask
    result: Result
