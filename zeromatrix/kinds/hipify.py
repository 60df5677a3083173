"""The first half of ROCm's ops suite: converts DeepSpeed's op sources to HIP. It needs no device."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from zeromatrix.base.text import one_line
from zeromatrix.kinds.runnable import RunnableTask
from zeromatrix.kinds.suite import Suite
from zeromatrix.matrix.load import Matrix
from zeromatrix.matrix.schema import Ops
from zeromatrix.model.records import Item, Result
from zeromatrix.protocol.jobs import Job
from zeromatrix.tasks.sources import Contents
from zeromatrix.tasks.stack import Stack
from zeromatrix.tasks.task import ItemTable, Session

if TYPE_CHECKING:
    from zeromatrix.probing.rig import Rig


class HipifyTask(Suite):
    kind, noun = "hipify", "file"
    item_table = ItemTable("hipify.csv", {"file": "name", "status": "status", "error": "error"})

    @classmethod
    def sessions(cls, stack: Stack, default: bool) -> list[Session]:
        return []

    @classmethod
    def tasks(cls, matrix: Matrix, session: Session, workloads: Sequence[str]) -> Sequence[RunnableTask]:
        return [cls(matrix, session, cls.kind)] if session.suite == "ops" and session.stack.accelerator.hip else []

    @property
    def ranks(self) -> int:
        return 1

    @property
    def devices(self) -> int:
        return 0

    def facts(self, contents: Contents) -> dict[str, Any]:
        return {}

    def run(self, rig: "Rig") -> Result:
        ending = rig.run(Job("hipify", rig.device, 1), "ops", (self.stack.settings.ops or Ops()).timeout)
        items = [
            Item(workload=self.name, name=name, status="failed" if problem else "passed", error=one_line(problem))
            for name, problem in ending.states[0].objections.items()
        ]
        return Result(rig.row(ending).changed(deepspeed=rig.environment.versions.get("deepspeed", "")), items=items)
