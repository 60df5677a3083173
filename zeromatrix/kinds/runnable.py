"""What every kind of task adds to a Task: how it is found in a session, and how it runs on a rig."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from zeromatrix.base.log import Log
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

    @abstractmethod
    def run(self, rig: "Rig") -> Result:
        """Plans the probe's jobs, and reads what they report."""
