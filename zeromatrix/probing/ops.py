"""The ops suite: builds each JIT op in a process of its own, and hipifies for ROCm."""

import os
import re
import shutil
import time
from typing import Any

from zeromatrix.base import interrupts
from zeromatrix.base.errors import suggest
from zeromatrix.base.text import one_line
from zeromatrix.model.records import Item, Result
from zeromatrix.probing.cell import row_of
from zeromatrix.probing.rig import Rig
from zeromatrix.probing.supervise import Ending, supervise

COMPILER_ERROR = re.compile(
    r"^(?:\S*/)?(.*(?:\berror(?: #?\w+)?: |undefined reference|cannot find -l|: not found).*)$", re.M
)


def _job(rig: Rig, settings: dict[str, Any]) -> tuple[Ending, str]:
    with rig.environment.build_cache("ops") as cache:
        with rig.start(settings, cache.folder) as job:
            ending = supervise(job, rig.task.ops.timeout, rig.progress)
        if ending.orderly:
            cache.finished()
    return ending, job.processes[0].output.text()


def run(rig: Rig) -> Result:
    listing, _ = _job(rig, {"task": "ops", "op": ""})
    row = row_of(rig, listing)
    if row.status != "passed":
        return Result(row)
    compiler = rig.variables(rig.scratch).get("CXX", "c++").split()[0]
    if not shutil.which(compiler, path=rig.environment.site.variables.get("PATH", os.defpath)):
        return Result(row.changed(status="error", phase="init", error=f"no C++ compiler: {compiler} is not on PATH"))
    objections: dict[str, str] = listing.states[0]["ops"]
    names = list(dict.fromkeys(sorted(objections) if rig.task.ops.only is None else rig.task.ops.only))
    if not names:
        return Result(row.changed(status="error", phase="init", error="there is no op to build"))
    items: list[Item] = []
    for name in names:
        if interrupts.requested():
            return Result(row.changed(status="error", phase="init", error=interrupts.reason()), items=items)
        items.append(_build(rig, name, objections))
    return Result(row, items=items)


def _build(rig: Rig, name: str, objections: dict[str, str]) -> Item:
    if name not in objections:
        return Item(workload="ops", name=name, status="error", error=f"no such op here{suggest(name, objections)}")
    if objections[name]:
        return Item(workload="ops", name=name, status="incompatible", error=one_line(objections[name]))
    start = time.monotonic()
    ending, output = _job(rig, {"task": "ops", "op": name})
    first = COMPILER_ERROR.search(output) if ending.status == "failed" and ending.orderly else None
    return Item(
        workload="ops",
        name=name,
        status="built" if ending.status == "passed" else ending.status,
        error=one_line(first[1]) if first else ending.error,
        seconds=round(time.monotonic() - start, 1),
    )


def hipify(rig: Rig) -> Result:
    ending, _ = _job(rig, {"task": "hipify"})
    items = [
        Item(workload="hipify", name=name, status="failed" if problem else "passed", error=one_line(problem))
        for name, problem in ending.states[0].get("files", {}).items()
    ]
    return Result(row_of(rig, ending).changed(deepspeed=rig.environment.versions.get("deepspeed", "")), items=items)
