"""Runs one task from start to end. Whatever stops it, it gives a row."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from zeromatrix.base import interrupts, locks
from zeromatrix.base.errors import CouldNotTell, StackFault, Unavailable
from zeromatrix.base.log import Log
from zeromatrix.base.text import one_line
from zeromatrix.cells import known_failures
from zeromatrix.cells.definition import Definitions
from zeromatrix.cells.project import Project
from zeromatrix.environment import bytecode, cache, compatibility, leases
from zeromatrix.environment.recipe import find_site, make_recipe
from zeromatrix.environment.report import machine_report
from zeromatrix.environment.variables import with_settings
from zeromatrix.model.records import Result, Row
from zeromatrix.probing import cell, ops, unit, unit_source
from zeromatrix.probing.rig import Rig
from zeromatrix.tasks.task import Task

INSTALLED = "installed, not run"


@dataclass(frozen=True)
class Installing:
    only: bool = False
    # Take git branches at the commit that they had last time.
    reuse: bool = False
    refresh_since: float = 0


def described(result: Result, task: Task, definitions: Definitions) -> Result:
    """Adds what the row is a measurement of."""
    settings = {name: task.training[name] for name in ("backend", "dtype", "steps")} if task.workload else {}
    row = result.row.changed(
        **settings,
        ranks=task.ranks,
        definition=definitions.of(task),
        base_definition=definitions.of_base(task),
        trial=task.stack.trial,
    )
    return known_failures.judged(result._replace(row=row), task.stack)


class TaskRun:
    def __init__(
        self, project: Project, task: Task, installing: Installing, log: Log, progress: Callable[[str], None]
    ) -> None:
        self._project, self._task, self._installing = project, task, installing
        self._log, self._progress = log, progress
        self._definitions = Definitions(project)
        self._phase = "install"
        self.report: dict[str, Any] = {}

    def run(self) -> Result:
        task, start = self._task, time.monotonic()
        self._log.write(f"=== {task.key} ===")
        definition = self._definitions.of(task)
        try:
            result = self._measure()
        except Unavailable as reason:
            result = Result(Row.of(task.key, "skipped", error=one_line(str(reason))))
        except (StackFault, CouldNotTell, OSError) as error:
            row = Row.of(task.key, "failed" if isinstance(error, StackFault) else "error")
            result = Result(row.changed(phase=self._phase, error=one_line(str(error))))
        if result.row.status in ("passed", "failed") and Definitions(self._project).of(task) != definition:
            result = Result(Row.of(task.key, "error", phase=self._phase, error="its files changed while it ran"))
        if result.row.status != "skipped":
            result = result._replace(row=result.row.changed(seconds=round(time.monotonic() - start, 1)))
        result = described(result, task, self._definitions)
        self._log.write(f"=== {task.key}: {result.row.status} {result.row.error}".rstrip())
        return result

    def _measure(self) -> Result:
        task, installing, log = self._task, self._installing, self._log
        interrupts.check()
        if not installing.only:  # first, as it is the quickest and needs no set-up script
            leases.require_any_device(task)
        site = find_site(task, to_run=not installing.only)
        devices = [] if installing.only else leases.usable_devices(task, with_settings(site.variables, task.env))
        for conflict in compatibility.conflicts(task.stack, task.matrix.root):
            log.write(f"warning: {conflict}")
        self.report |= {"python": site.python.version, **machine_report(task.stack.accelerator, site.variables)}
        recipe = make_recipe(task, site, self._definitions.contents, log, installing.reuse)
        with ExitStack() as held:
            environment = held.enter_context(cache.provide(recipe, log, self._progress, installing.refresh_since))
            self.report["packages"] = environment.versions
            deepspeed = environment.versions.get("deepspeed")
            tests = unit_source.checkout(task, deepspeed, log, installing.reuse) if task.unit else None
            if installing.only:
                return Result(Row.of(task.key, "skipped", error=INSTALLED))
            self._phase = "import"
            bytecode.share(environment)
            mine = held.enter_context(leases.lease(task, devices, self._progress))
            self.report |= {"devices_found": devices, "devices_used": mine}
            scratch = held.enter_context(locks.scratch_folder())
            rig = Rig(task, environment, mine, scratch, log, self._progress, self.report)
            if task.workload:
                return cell.run(rig)
            if tests:
                return unit.run(rig, tests)
            return ops.hipify(rig) if task.name == "hipify" else ops.run(rig)
