"""What `upgrade` or `parity` was asked to train, and the project that follows from that."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from zeromatrix.actions.sides.own_script import with_script
from zeromatrix.base.errors import UsageError
from zeromatrix.cells.project import Project
from zeromatrix.matrix.load import Matrix, load
from zeromatrix.matrix.schema import Gates, Workload
from zeromatrix.protocol.addresses import checked_entry, is_address
from zeromatrix.protocol.stages import Stage


@dataclass(frozen=True)
class Request:
    matrix: Path
    results: Path | None = None
    script: Sequence[str] = ()
    stages: Sequence[Stage] = ()
    workloads: Sequence[str] = ()
    ranks: int | None = None
    steps: int | None = None
    python: str | None = None
    writes: Sequence[str] = ()
    allowed: Sequence[str] = ()
    restart: str | None = None
    # Added to the last side.
    added: Sequence[str] = ()
    resume: bool = False
    # A warning is no-go.
    strict: bool = False
    as_is: bool = False
    small: bool = False
    # In place of the matrix's default workloads.
    usual_workloads: Sequence[str] = ()


def present_project(request: Request) -> Project:
    if not (request.script or request.matrix.exists()):
        raise UsageError(f"there is no {request.matrix}, so name the training after --, as in: -- train.py ARGUMENTS")
    project = project_at(request, request.matrix, request.results)
    project.check_workloads(request.workloads)
    return project


def project_at(request: Request, path: Path, results: Path | None) -> Project:
    matrix = load(path) if path.exists() else Matrix.bare(path)
    matrix = with_script(matrix, request.script) if request.script else matrix
    chosen = {name: value for name in ("ranks", "steps", "restart") if (value := getattr(request, name))}
    chosen |= {"adapt": False} if request.as_is else {}
    chosen |= {"small": True} if request.small else {}
    typed = list(map(_as_typed, request.writes))
    workloads = {
        name: workload.model_copy(update={**chosen, "writes": [*workload.writes, *typed]})
        for name, workload in matrix.workloads.items()
    }
    if request.strict:
        workloads = {name: _strict(workload) for name, workload in workloads.items()}
    return Project.of(replace(matrix, workloads=workloads), results)


def _strict(workload: Workload) -> Workload:
    gates = (workload.gates or Gates()).model_copy(update={"warnings": "fail"})
    return workload.model_copy(update={"gates": gates})


def _as_typed(entry: str) -> str:
    """On a command line, a path is relative to the working folder."""
    try:
        return checked_entry(entry) if is_address(entry) else os.path.abspath(os.path.expanduser(entry))
    except ValueError as error:
        raise UsageError(f"--writes: {error}") from None
