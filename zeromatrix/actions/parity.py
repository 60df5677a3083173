"""The `parity` command: runs the parity suite on a side, as `upgrade` would run OLD."""

from collections.abc import Sequence

from zeromatrix.actions.sides.naming import Side, default_sides, sides
from zeromatrix.actions.sides.planning import Planner
from zeromatrix.actions.sides.request import Request
from zeromatrix.actions.sides.subject import Subject, measure
from zeromatrix.base import locks
from zeromatrix.base.errors import UsageError
from zeromatrix.base.secrets import mask_addresses
from zeromatrix.cells.project import Project
from zeromatrix.kinds.parity import ParityTask
from zeromatrix.model.axes import Axis
from zeromatrix.model.records import Key, Result
from zeromatrix.pages.answers import files
from zeromatrix.pages.terminal import Terminal
from zeromatrix.parity.axes import Outcome
from zeromatrix.verdict.parity import ParityAnswer


def parity(
    request: Request, side: str | None, only: Sequence[Axis], project: Project, terminal: Terminal
) -> ParityAnswer:
    outcomes: dict[tuple[Key, str], Outcome] = {}
    packages: set[tuple[str, str]] = set()

    def keep(key: Key, axis: Axis, outcome: Outcome) -> None:
        outcomes[key, axis] = outcome

    def run(subjects: Sequence[Subject]) -> Result:
        (subject,) = subjects
        task = ParityTask.of(subject.task, only=tuple(only), allowed=tuple(request.allowed), on_outcome=keep)
        if only or request.allowed:  # such a row is not the matrix's own
            task = task.on(
                task.stack.variant("+".join([task.stack.name, *only, *["allowing"] * bool(request.allowed)]))
            )
        result, installed = measure(subject.project, task, terminal)
        packages.update(installed.items())
        return result

    results, limits = [], []
    names: dict[Key, str] = {}
    with locks.scratch_folder() as scratch:
        chosen = sides(request, [side], project, scratch) if side else default_sides(request, project)
        files.prepare(project.results, files.PARITY)
        for each in chosen:
            usual = () if request.workloads else _workloads(each)
            found, unchecked = Planner(request, [each], "your run", run, lambda result: result, terminal, usual).plan()
            results += found
            limits += unchecked
            name = " with ".join([side or each.title, *request.added])
            names |= dict.fromkeys((result.row.key for result in found), mask_addresses(name))
    return ParityAnswer(results, limits, names, outcomes, packages)


def _workloads(side: Side) -> list[str]:
    """All but those that have `parity: false` themselves."""
    workloads = side.project.matrix.workloads
    names = [name for name in side.project.default_workloads if workloads[name].parity != []]
    if not names:
        raise UsageError("every workload has `parity: false` or `default: false`; name one with --workload")
    return names
