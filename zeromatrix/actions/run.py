"""Runs sessions, stores their results, and shows the matrix."""

import importlib
import shlex
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from zeromatrix.actions.recording import say_result, say_stored, store
from zeromatrix.actions.task_run import Installing, TaskRun
from zeromatrix.base import interrupts
from zeromatrix.base.errors import Exit, UsageError
from zeromatrix.base.log import Log
from zeromatrix.base.secrets import mask
from zeromatrix.cells.definition import Definitions
from zeromatrix.cells.project import Project
from zeromatrix.kinds.parity import ParityTask
from zeromatrix.kinds.runnable import RunnableTask
from zeromatrix.matrix import requirements
from zeromatrix.matrix.requirements import Requirement
from zeromatrix.model.records import Absence, Row, exit_code
from zeromatrix.pages import names
from zeromatrix.pages.terminal import Terminal, on_github
from zeromatrix.protocol.stages import position
from zeromatrix.store import runs
from zeromatrix.store.merge import Merged, merge
from zeromatrix.tasks.task import Session

NO_WORKLOAD = "no workload has this stage under its `stages`"


@dataclass(frozen=True)
class Options:
    workloads: Sequence[str] = ()
    swaps: Sequence[str] = ()
    trial: Literal["with", "bisect"] = "with"
    refresh: bool = False
    install_only: bool = False
    no_install: bool = False
    resume: bool = False
    # Whether a missing device is an error rather than a skip.
    required: bool = False
    # Set in a Slurm job, whose submitter looks for this id and names the cause of an interrupt itself.
    run_id: str = ""
    started: float = field(default_factory=time.time)
    # Where the command was typed; nox has left that folder by the time a session runs.
    typed_in: Path = field(default_factory=Path.cwd)
    # For each workload, the versions that a trial keeps if its stack has no result to take them from.
    held: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    @property
    def requirements(self) -> list[Requirement]:
        try:
            parsed = [requirements.parse(text) for text in self.swaps]
        except ValueError as error:
            raise UsageError(f"--with: {error}") from None
        # On a command line, a path is relative to the working folder rather than to matrix.yaml.
        return [requirement.anchored(self.typed_in) for requirement in parsed]


@dataclass(frozen=True)
class SessionPlan:
    session: Session
    tasks: list[RunnableTask]
    # With --resume, the rows that need no new run.
    kept: list[Row]


def plan(project: Project, sessions: Sequence[Session], options: Options) -> list[SessionPlan]:
    project.check_workloads(options.workloads)
    definitions = Definitions(project)
    merged = merge(project) if options.resume or options.swaps else Merged(project.results)
    present = merged.results if options.resume else {}
    plans = []
    for session in (definitions.trial(session, options.requirements, options.trial) for session in sessions):
        tasks = [_holding(task, merged, options) for task in project.tasks(session, options.workloads)]
        if not (tasks or options.workloads or project.default_workloads):
            raise UsageError("every workload has `default: false`; name one with --workload")
        rows = {task.name: present[task.key].row for task in tasks if task.key in present}
        done = {
            task.name: row
            for task in tasks
            if (row := rows.get(task.name))
            and row.status not in ("error", "skipped")
            and row.definition == definitions.of(task)
        }
        plans.append(SessionPlan(session, [task for task in tasks if task.name not in done], list(done.values())))
    return plans


def _holding(task: RunnableTask, merged: Merged, options: Options) -> RunnableTask:
    """A trial differs from its stack in what was swapped, and not in what has been released since."""
    base = merged.results.get(task.base().key)
    if not task.stack.base:
        return task
    resolved = merged.environment(base.row).get("packages") if base and not base.row.absence else None
    return task.holding(resolved or options.held.get(task.name, {}))


def run_plan(project: Project, planned: SessionPlan, options: Options, terminal: Terminal) -> list[Row]:
    """Runs one session and stores it as one run folder."""
    for row in planned.kept:
        say_stored(terminal, row)
    if not (planned.tasks or planned.kept or options.install_only):
        terminal.say(f"{planned.session.name}: skipped: {NO_WORKLOAD}", "skipped")
    start, log = runs.Start.beginning(project.results, options.run_id), Log()
    refresh_since = options.started if options.refresh else 0
    installing = Installing(options.install_only, options.no_install, refresh_since)
    results, reports = [], {}
    for task in planned.tasks:
        if interrupts.requested():
            break
        if isinstance(task, ParityTask) and not options.install_only:
            from zeromatrix.actions import parity_row  # it needs NumPy, which is slow to import

            result, report = parity_row.in_session(project, task, installing, log, terminal, resume=options.resume)
        else:
            with terminal.progress(names.run(task.key, task.stack.trial)) as progress:
                running = TaskRun(project, task, installing, log, progress)
                result, report = running.run(), running.report
        if result.row.status == "skipped" and options.required and not result.row.absence:
            result = result.with_row(status="error", phase="install")
        if options.run_id and interrupts.requested():
            break
        results.append(result)
        reports[task.name] = {**report, "with": [mask(text) for text in options.swaps]}
        say_result(terminal, result)
    measured = [result for result in results if result.row.status != "skipped"]
    if measured and on_github():
        terminal.folded(f"Log of {planned.session.name}", log.text())
    stored = store(project, start, measured, reports, log, terminal) if measured else []
    return [*planned.kept, *stored, *(result.row for result in results if result.row.status == "skipped")]


def run_all(
    project: Project, plans: Sequence[SessionPlan], options: Options, terminal: Terminal, jobs: int = 1
) -> list[Row]:
    with interrupts.deferred(), ThreadPoolExecutor(jobs) as pool:
        # The merge's slowest import, done while the first cell runs.
        preload = threading.Timer(1, importlib.import_module, ["pandas"])
        preload.start()
        futures = [pool.submit(run_plan, project, planned, options, terminal) for planned in plans]
        rows = [row for future in futures for row in future.result()]
    preload.cancel()
    return rows


def install_first(
    project: Project, plans: Sequence[SessionPlan], options: Options, terminal: Terminal, jobs: int
) -> tuple[list[SessionPlan], list[Row]]:
    """Builds the environments; gives the plans that are left to run, and the rows of the builds that failed."""
    rows = run_all(project, plans, replace(options, install_only=True), terminal, jobs)
    kept = {row.key for planned in plans for row in planned.kept}
    failed = {row.key: row for row in rows if row.status != "skipped" and row.key not in kept}
    left = [replace(plan, tasks=[task for task in plan.tasks if task.key not in failed]) for plan in plans]
    return left, list(failed.values())


def outcome(rows: Sequence[Row], options: Options) -> Exit:
    if options.install_only and any(row.absence is Absence.INSTALLED for row in rows):
        rows = [row.changed(status="passed") if row.absence is Absence.INSTALLED else row for row in rows]
    return exit_code(rows)


def compare_commands(project: Project, rows: Sequence[Row], command: str) -> list[str]:
    """After `--with`: compares each trial with its stack, on what was tried."""
    commands = []
    tried = [row for row in rows if row.trial and row.status != "skipped"]
    for stack, base in {row.key.stack_id: row.base_key.stack_id for row in tried}.items():
        stack_rows = [row for row in tried if row.key.stack_id == stack]
        ambiguous = sum(stack.name == base.name for stack in project.stacks) > 1
        words = ["compare", *(str(stack_id) if ambiguous else stack_id.name for stack_id in (base, stack))]
        cells = [session for session in project.sessions if session.stack.id == base and not session.suite]
        stages, workloads = {row.stage for row in stack_rows}, {row.workload for row in stack_rows}
        if None not in stages and stages != {cell.stage for cell in cells}:
            words += [f"--stage={stage}" for stage in sorted(stages, key=position)]
        if workloads != set(project.default_workloads):
            words += [f"--workload={workload}" for workload in sorted(workloads)]
        commands.append(f"{command} {shlex.join(words)}")
    return commands
