"""Runs one task from start to end. Whatever stops it, it gives a row."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

from zeromatrix.base import interrupts, locks
from zeromatrix.base.errors import CouldNotTell, StackFault, Unavailable
from zeromatrix.base.log import Log
from zeromatrix.base.text import one_line
from zeromatrix.cells import inputs
from zeromatrix.cells.definition import Definitions
from zeromatrix.cells.project import Project
from zeromatrix.environment import bytecode, cache, compatibility, leases
from zeromatrix.environment.recipe import find_site, make_recipe
from zeromatrix.environment.report import machine_report
from zeromatrix.environment.variables import with_settings
from zeromatrix.model.records import Absence, Input, Result, Row
from zeromatrix.probing.rig import Rig
from zeromatrix.tasks.sources import file_inputs
from zeromatrix.tasks.task import Task


@dataclass(frozen=True)
class Installing:
    only: bool = False
    # Take git branches at the commit that they had last time.
    reuse: bool = False
    refresh_since: float = 0


def described(result: Result, task: Task, definitions: Definitions) -> Result:
    """Adds what the row is a measurement of."""
    row = task.described(result.row).changed(
        kind=task.kind,
        ranks=task.ranks,
        definition=definitions.of(task),
        base_definition=definitions.of_base(task),
        trial=task.stack.trial,
        base_stack=task.stack.base.name if task.stack.base else "",
    )
    own = [each.input for each in inputs.present(task.base(), definitions.contents)]
    return task.judged(result._replace(row=row, inputs=[*own, *result.inputs]))


class TaskRun:
    def __init__(
        self, project: Project, task: Task, installing: Installing, log: Log, progress: Callable[[str], None]
    ) -> None:
        self._project, self._task, self._installing = project, task, installing
        self._log, self._progress = log, progress
        self._definitions = Definitions(project)
        self._phase = "install"
        self._inputs: list[Input] = []
        self.report: dict[str, Any] = {}

    def run(self) -> Result:
        task, start = self._task, time.monotonic()
        self._log.write(f"=== {task.key} ===")
        before = described(Result(Row.of(task.key, "skipped")), task, self._definitions)
        try:
            result = self._measure()
        except Unavailable as reason:
            result = Result(Row.of(task.key, "skipped", error=one_line(str(reason))))
        except (StackFault, CouldNotTell, OSError) as error:
            row = Row.of(task.key, "failed" if isinstance(error, StackFault) else "error")
            result = Result(row.changed(phase=self._phase, error=one_line(str(error))))
        result = result._replace(inputs=[*self._inputs, *result.inputs])
        if result.row.status in ("passed", "failed") and self._changed_since(before, result):
            result = Result(Row.of(task.key, "error", phase=self._phase, error="its files changed while it ran"))
        if result.row.status != "skipped":
            result = result.with_row(seconds=round(time.monotonic() - start, 1))
        result = described(result, task, self._definitions)
        self._log.write(f"=== {task.key}: {result.row.status} {result.row.error}".rstrip())
        return result

    def _changed_since(self, before: Result, result: Result) -> bool:
        task, now = replace(self._task), Definitions(self._project)  # a copy, which looks for its files afresh
        read = [*before.inputs, *result.inputs]
        return now.of(task) != before.row.definition or bool(inputs.changed(task.base(), read, now.contents))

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
        if task.stack.base and not task.stack.held and task.stack.trial != "upgrade":
            with suppress(CouldNotTell):  # then its stack can't have been built either
                base = make_recipe(task.base(), site, self._definitions.contents, Log(), reuse=True)
                task = task.holding(cache.built_versions(base))
        recipe = make_recipe(task, site, self._definitions.contents, log, installing.reuse)
        sourced = {path: self._definitions.contents.of(path) for path in site.sourced}
        self._inputs = [*recipe.commits, *file_inputs(task.name, task.matrix.root, sourced)]
        with ExitStack() as held:
            environment = held.enter_context(cache.provide(recipe, log, self._progress, installing.refresh_since))
            self.report["packages"] = environment.versions
            prepared = task.prepare(environment.versions, log, installing.reuse)
            if installing.only:
                return Result(Row.of(task.key, "skipped", error=Absence.INSTALLED.value, absence=Absence.INSTALLED))
            self._phase = "import"
            bytecode.share(environment)
            mine = held.enter_context(leases.lease(task, devices, self._progress))
            self.report |= {"devices_found": devices, "devices_used": mine}
            scratch = held.enter_context(locks.scratch_folder())
            return task.run(Rig(task, environment, mine, scratch, log, self._progress, prepared, self.report))
