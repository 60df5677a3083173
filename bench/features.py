"""The features suite against the bare import."""

from collections.abc import Iterator
from pathlib import Path

from bench.cells import python_of
from bench.timing import STACK, ZEROMATRIX, Figure, against, medians, write_matrix
from zeromatrix.cells.project import Project
from zeromatrix.store.merge import merge


def suite(folder: Path) -> Iterator[Figure]:
    """In the user's own cache. The round that isn't counted builds the ops."""
    write_matrix(folder, {"one": STACK}, features={"only": {"compile": []}})
    project = Project.load(folder / "matrix.yaml")
    imports: list[str | Path] = [python_of(project), "-c", "import torch, deepspeed"]
    run = [*ZEROMATRIX, "run", "cpu-features"]
    # The stack has true faults, so the suite ends with 1. Finding their causes is part of its work.
    floor, seconds = medians([imports, run], folder, rounds=3, codes=(0, 1))
    (row,) = (row for row in merge(project).rows if row.workload == "features")
    if row.phase:
        raise SystemExit(f"the suite stopped early: {row.error}")
    yield against("warm features suite, against the import", seconds, floor, 25)
