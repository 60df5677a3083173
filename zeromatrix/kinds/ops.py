"""The ops suite: builds each JIT op in a process of its own."""

import os
import re
import shutil
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from zeromatrix.base import interrupts
from zeromatrix.base.errors import suggest
from zeromatrix.base.text import one_line
from zeromatrix.kinds.runnable import RunnableTask
from zeromatrix.kinds.suite import Suite
from zeromatrix.matrix.load import Matrix
from zeromatrix.matrix.schema import Ops
from zeromatrix.model.records import Item, Result
from zeromatrix.protocol.jobs import OpsJob
from zeromatrix.tasks.sources import Contents
from zeromatrix.tasks.stack import Stack
from zeromatrix.tasks.task import ItemTable, Session

if TYPE_CHECKING:
    from zeromatrix.probing.rig import Rig

COMPILER_ERROR = re.compile(
    r"^(?:\S*/)?(.*(?:\berror(?: #?\w+)?: |undefined reference|cannot find -l|: not found).*)$", re.M
)


class OpsTask(Suite):
    kind, noun = "ops", "op"
    item_table = ItemTable("ops.csv", {"op": "name", "status": "status", "error": "error"})

    @classmethod
    def sessions(cls, stack: Stack, default: bool) -> list[Session]:
        return [Session(stack, None, cls.kind, "DeepSpeed's JIT ops.", in_ci=stack.settings.ops is not None)]

    @classmethod
    def tasks(cls, matrix: Matrix, session: Session, workloads: Sequence[str]) -> Sequence[RunnableTask]:
        hipify_alone = session.stack.accelerator.hip and (session.stack.settings.ops or Ops()).only == []
        return [] if hipify_alone else super().tasks(matrix, session, workloads)

    @property
    def ops(self) -> Ops:
        return self.stack.settings.ops or Ops()

    @property
    def ranks(self) -> int:
        return 1

    def facts(self, contents: Contents) -> dict[str, Any]:
        return {"only": self.ops.only, "timeout": self.ops.timeout}

    def run(self, rig: "Rig") -> Result:
        listing = rig.run(OpsJob("ops", rig.device, 1, op=""), "ops", self.ops.timeout)
        row = rig.row(listing)
        if row.status != "passed":
            return Result(row)

        def stopped(why: str) -> Result:
            return Result(row.changed(status="error", phase="init", error=why), items=items)

        items: list[Item] = []
        if not shutil.which(rig.compiler, path=rig.environment.site.variables.get("PATH", os.defpath)):
            return stopped(f"no C++ compiler: {rig.compiler} is not on PATH")
        objections = listing.states[0].objections
        names = list(dict.fromkeys(sorted(objections) if self.ops.only is None else self.ops.only))
        if not names:
            return stopped("there is no op to build")
        for name in names:
            if interrupts.requested():
                return stopped(interrupts.reason())
            items.append(self._build(rig, name, objections))
        return Result(row, items=items)

    def _build(self, rig: "Rig", name: str, objections: dict[str, str]) -> Item:
        item = Item(workload=self.name, name=name, status="error")
        if name not in objections:
            return item.changed(error=f"no such op here{suggest(name, objections)}")
        if objections[name]:
            return item.changed(status="incompatible", error=one_line(objections[name]))
        start = time.monotonic()
        ending = rig.run(OpsJob("ops", rig.device, 1, op=name), "ops", self.ops.timeout)
        first = COMPILER_ERROR.search(ending.output) if ending.status == "failed" and ending.orderly else None
        return item.changed(
            status="built" if ending.status == "passed" else ending.status,
            error=one_line(first[1]) if first else ending.error,
            seconds=round(time.monotonic() - start, 1),
        )
