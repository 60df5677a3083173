"""The `parity` command: derives the rows of the parity suite for a side."""

from collections.abc import Sequence
from dataclasses import replace

from zeromatrix.actions import parity_row
from zeromatrix.actions.recording import store
from zeromatrix.actions.run_maker import RunMaker, command_runs
from zeromatrix.actions.sides.naming import ProjectStack, default_sides, sides
from zeromatrix.actions.sides.planning import Planner, reuse_note
from zeromatrix.actions.sides.request import Request
from zeromatrix.axes.table import AXES
from zeromatrix.base.errors import UsageError
from zeromatrix.base.log import Log
from zeromatrix.base.secrets import mask_addresses
from zeromatrix.cells.project import Project
from zeromatrix.experiments.parity_answer import ParityAnswer
from zeromatrix.experiments.spec import RunSpec, Side
from zeromatrix.kinds.parity import ParityTask
from zeromatrix.pages.answers import files
from zeromatrix.pages.terminal import Terminal
from zeromatrix.store.runs import Start
from zeromatrix.verdict.facts import Unchecked


def parity(
    request: Request, side: str | None, only: Sequence[str], project: Project, terminal: Terminal, *, shows_sample: bool
) -> ParityAnswer:
    def task_of(side: Side) -> ParityTask:
        return ParityTask.of(side.task, only=tuple(only), allowed=tuple(request.allowed), shows_sample=shows_sample)

    def first_run(sides: Sequence[Side]) -> RunSpec:
        return parity_row.own_run(sides[0].project, task_of(sides[0]))

    answer = ParityAnswer()
    # No stored run has a sample.
    resume = request.resume and not shows_sample
    with command_runs(RunMaker(terminal), resume=resume, hastens_products=True) as (runs, scratch):
        stacks = sides(request, [side], project, scratch) if side else default_sides(request, project)
        files.prepare(project.results, files.PARITY)
        for stack in stacks:
            asked = replace(request, usual_workloads=() if request.workloads else _workloads(stack))
            for cell in Planner(asked, [stack], runs, terminal, name="your run", first_run=first_run).plan():
                task, log, start = _named_apart(task_of(cell.sides[0])), Log(), Start.beginning(project.results)
                result, axes, report = parity_row.derive(stack.project, task, cell.first_run, runs, log)
                if result.row.status != "skipped":
                    (row,) = store(stack.project, start, [result], {task.name: report}, log, terminal)
                    result = result._replace(row=row)
                answer.results.append(result)
                if task.own_gates.warnings == "fail":
                    answer.strict.add(task.key)
                answer.unchecked.extend([*cell.unchecked, *_left_out(task)])
                answer.sides[task.key] = mask_addresses(" with ".join([side or stack.title, *request.added]))
                answer.outcomes.update({(task.key, name): axis for name, axis in axes.items()})
                answer.packages.update(report.get("packages", {}).items())
    answer.unchecked.extend(reuse_note(runs))
    return answer


def _left_out(task: ParityTask) -> list[Unchecked]:
    why = "--only leaves it out" if task.only else "`parity` in matrix.yaml leaves it out"
    return [Unchecked(task.key.cell, axis, why) for axis in AXES if axis not in task.axes]


def _named_apart(task: ParityTask) -> ParityTask:
    """A row with options of its own is not the matrix's."""
    words = [*task.only, "allowing"] if task.allowed else task.only
    return task.on(task.stack.variant("+".join([task.stack.name, *words]))) if words else task


def _workloads(stack: ProjectStack) -> list[str]:
    """All but those that have `parity: false` themselves."""
    workloads = stack.project.matrix.workloads
    names = [name for name in stack.project.default_workloads if workloads[name].parity != []]
    if not names:
        raise UsageError("every workload has `parity: false` or `default: false`; name one with --workload")
    return names
