"""Runs a side of a comparison once more, in another way."""

from dataclasses import replace

from zeromatrix.actions.run import Options, SessionPlan, plan, run_plan
from zeromatrix.base import interrupts
from zeromatrix.base.errors import UsageError
from zeromatrix.cells.definition import Definitions
from zeromatrix.cells.project import Project
from zeromatrix.kinds.conditions import Handover
from zeromatrix.kinds.training import TrainingTask
from zeromatrix.model.differences import Witness
from zeromatrix.model.records import Result
from zeromatrix.pages.terminal import Terminal
from zeromatrix.protocol.checks import CHECKS
from zeromatrix.store.merge import Merged, stored
from zeromatrix.verdict import witnesses


def as_witness(task: TrainingTask, witness: Witness) -> TrainingTask:
    stack = task.stack.variant(witnesses.stack_name(task.stack.name, witness))
    return replace(task.on(stack), ways=witness.ways, spared=frozenset(CHECKS))


def run_for_stored(
    terminal: Terminal, project: Project, merged: Merged, result: Result, witness: Witness, lineage: str
) -> Result | None:
    """None unless that row's cell can run here, with the very packages that it had."""
    row, report = result.row, merged.environment(result.row)
    options = Options(
        [row.workload], report.get("with", []), "bisect" if row.trial == "bisect" else "with", no_install=True
    )
    try:
        (task,) = plan(project, project.select([row.base_key.session]), options)[0].tasks
    except UsageError:
        return None
    if not isinstance(task, TrainingTask) or Definitions(project).of(task) != row.definition:
        return None
    task = as_witness(task, witness)
    planned = SessionPlan(task.session, [replace(task, handover=Handover(lineage=lineage))], [])
    rows = run_plan(project, planned, Options(no_install=True), terminal)
    interrupts.check()
    found = stored(project, task) if rows[0].run else None
    return found[0] if found and found[1] == report.get("packages") else None
