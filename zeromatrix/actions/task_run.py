"""Runs one task from start to end. Whatever stops it, it gives a row."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from packaging.utils import canonicalize_name

from zeromatrix.base import interrupts, locks
from zeromatrix.base.errors import CouldNotTell, StackFault, Unavailable
from zeromatrix.base.log import Log
from zeromatrix.base.text import displayed_line, one_line, some
from zeromatrix.cells import inputs
from zeromatrix.cells.definition import Definitions
from zeromatrix.cells.project import Project
from zeromatrix.devices import leases, room
from zeromatrix.devices.report import machine_report
from zeromatrix.environment import bytecode, cache, compatibility, gpu_packages
from zeromatrix.environment.recipe import find_site, make_recipe
from zeromatrix.environment.variables import with_settings
from zeromatrix.kinds import conditions
from zeromatrix.kinds.runnable import RunnableTask, Tried
from zeromatrix.model.records import Absence, Input, Result, Row
from zeromatrix.probing import allocation, remote
from zeromatrix.probing.nodes import Node, ThisNode
from zeromatrix.probing.rig import Rig
from zeromatrix.tasks.sources import file_inputs, imported_names
from zeromatrix.tasks.task import Launched, LauncherFound


@dataclass(frozen=True)
class Installing:
    only: bool = False
    # Take git branches at the commit that they had last time.
    reuse: bool = False
    refresh_since: float = 0
    # Ask the indexes whether what is unpinned has newer releases.
    resolve: bool = False


def described(result: Result, task: RunnableTask, definitions: Definitions) -> Result:
    """Adds what the row is a measurement of."""
    row = task.described(result.row).changed(
        kind=task.kind,
        ranks=task.world,
        nodes=task.nodes,
        definition=definitions.of(task),
        base_definition=definitions.of_base(task),
        trial=task.stack.trial,
        base_stack=task.stack.base.name if task.stack.base else "",
    )
    own = [each.input for each in inputs.present(task.base(), definitions.contents)]
    return task.judged(result._replace(row=row, inputs=[*own, *result.inputs]))


class TaskRun:
    def __init__(
        self, project: Project, task: RunnableTask, installing: Installing, log: Log, progress: Callable[[str], None]
    ) -> None:
        self._project, self._task, self._installing = project, task, installing
        self._log, self._progress = log, progress
        self._definitions = Definitions(project)
        self._phase = "install"
        self._inputs: list[Input] = []
        # Seconds spent waiting for cores and devices, which say nothing of the row.
        self._waited = 0.0
        self._surveyed_ranks = task.ranks
        self.report: dict[str, Any] = {}

    def run(self) -> Result:
        task, start = self._task, time.monotonic()
        self._log.write(f"=== {task.key} ===")
        before = described(Result(Row.of(task.key, "skipped")), task, self._definitions)
        try:
            with ExitStack() as held:
                result = self._measure(held)
        except Unavailable as reason:
            result = Result(Row.of(task.key, "skipped", error=one_line(str(reason))))
        except (StackFault, CouldNotTell, OSError) as error:
            row = Row.of(task.key, "failed" if isinstance(error, StackFault) else "error")
            phase = error.phase if isinstance(error, CouldNotTell) and error.phase else self._phase
            result = Result(row.changed(phase=phase, error=one_line(str(error))))
        result = result._replace(inputs=[*self._inputs, *result.inputs])
        if result.row.status in ("passed", "failed") and (changed := self._changed_since(before, result)):
            cause = f"its files changed while it ran: {changed}"
            result = Result(Row.of(task.key, "error", phase=self._phase, error=displayed_line(cause)))
        if result.row.status != "skipped":
            result = result.with_row(seconds=round(time.monotonic() - start - self._waited, 1))
        result = described(result, self._task, self._definitions)
        self._log.write(f"=== {task.key}: {result.row.status} {result.row.error}".rstrip())
        return result

    def _changed_since(self, before: Result, result: Result) -> str:
        """Names what has changed; empty if nothing has."""
        task, now = replace(self._task), Definitions(self._project)  # a copy, which looks for its files afresh
        read = [*before.inputs, *result.inputs]
        if now.of(task) == before.row.definition:
            return inputs.changed(task.base(), read, now.contents)
        files = now.contents.changed_since(self._definitions.contents)
        return f"{some(files)}; if that is output, write it elsewhere" if files else "one was added or removed"

    def _measure(self, held: ExitStack) -> Result:
        task, installing, log = self._task, self._installing, self._log
        interrupts.check()
        nodes = [] if installing.only else self._nodes(held)
        site = find_site(task, to_run=not installing.only)
        variables = with_settings(site.variables, task.env)
        settings = {name: variables[name] for name in task.env if name in variables}
        machines = [node.survey(leases.Needs.of(task), variables, settings) for node in nodes]
        for conflict in compatibility.conflicts(task.stack, task.matrix.root):
            log.write(f"warning: {conflict}")
        first, *others = machines or [machine_report(task.stack.accelerator, variables)]
        self.report |= {"python": site.python.version, **first, **({"other_nodes": others} if others else {})}
        if task.stack.base and not task.stack.held and task.stack.trial != "upgrade":
            with suppress(CouldNotTell):  # then its stack can't have been built either
                base = make_recipe(task.base(), site, self._definitions.contents, Log(), reuse=True)
                task = task.holding(cache.built_versions(base))
        recipe = make_recipe(task, site, self._definitions.contents, log, installing.reuse)
        sourced = {path: self._definitions.contents.of(path) for path in site.sourced}
        self._inputs = [*recipe.commits, *file_inputs(task.name, task.matrix.root, sourced)]
        provided = cache.provide(recipe, log, self._progress, installing.refresh_since, installing.resolve)
        environment = held.enter_context(provided)
        self.report["packages"] = environment.versions
        self.report["libraries"] = " ".join(sorted(self._libraries() & environment.versions.keys()))
        prepared = task.prepare(environment.versions, log, installing.reuse)
        if installing.only:
            return Result(Row.of(task.key, "skipped", error=Absence.INSTALLED.value, absence=Absence.INSTALLED))
        self._phase = "import"
        bytecode.share(environment)
        scratch = held.enter_context(locks.scratch_folder())
        rig = Rig(task, environment, nodes, scratch, log, self._progress, prepared, self.report)
        if left_out := gpu_packages.left_out(recipe, environment.versions):
            task = task.without(left_out)
        tried = task.started(lambda attempt: self._run_leased(attempt, rig, variables, settings))
        self._task = replace(tried.task, session=self._task.session)
        return conditions.with_kernel_releases(tried.result, {**environment.versions, **left_out})

    def _run_leased(self, task: RunnableTask, rig: Rig, variables: dict[str, str], settings: dict[str, str]) -> Tried:
        """A command that turns out to start a launcher is run again, on as many of that launcher's ranks as fit."""
        nodes = rig.nodes

        def run(task: RunnableTask) -> Tried:
            with ExitStack() as leased:
                if task.ranks != self._surveyed_ranks:
                    nodes[0].survey(leases.Needs.of(task), variables, settings)
                    self._surveyed_ranks = task.ranks
                self._lease(nodes, leased)
                return Tried(task, task.run(replace(rig, task=task, scratch=Path(mkdtemp(dir=rig.scratch)))))

        try:
            return run(task)
        except LauncherFound as found:
            asked = found.asked
        ranks = task.as_written().own_ranks
        if task.settings.ranks is None and isinstance(nodes[0], ThisNode):
            most = room.room(task.stack.accelerator, variables)
            asked = asked or (most if task.devices else 0)  # a launcher that names no number takes every device
            ranks = room.fitted(asked, most) if asked else ranks
        return run(replace(task, launched=Launched(asked, ranks)))

    def _libraries(self) -> set[str]:
        """The names that the workload's code imports, and those that it adds to its stack."""
        task = self._task
        names = {name for file in task.code(self._definitions.contents) for name in imported_names(file)}
        added = (each for step in task.install_steps[len(task.stack.install_steps) :] for each in step)
        return {*map(canonicalize_name, names), *(each.requirement.package(task.matrix.root) for each in added)}

    def _lease(self, nodes: Sequence[Node], leased: ExitStack) -> None:
        """Node by node in one order, so that two tasks can't each hold a half."""
        start = time.monotonic()
        try:
            devices = [leased.enter_context(node.lease(self._progress)) for node in nodes]
        finally:
            self._waited += time.monotonic() - start
        self.report["devices_used"] = devices[0]

    def _nodes(self, held: ExitStack) -> Sequence[Node]:
        task = self._task
        if chosen := allocation.to_use(task.nodes):
            self._progress(f"starting on {', '.join(chosen.nodes)}")
            return remote.open_nodes(chosen, self._log, held)
        # Before the stack's Python and its set-up script are looked for, as it is the quickest reason to skip.
        leases.usable_devices(leases.Needs.of(task), with_settings(os.environ, task.env), at_least=1)
        return [ThisNode()]
