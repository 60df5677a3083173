"""Trains one workload, and combines the ranks' figures into its row."""

import re
from typing import Any

from zeromatrix.base.text import one_line
from zeromatrix.model.records import Break, Result, Row, breaking_lines
from zeromatrix.probing.rig import Rig
from zeromatrix.probing.supervise import Ending, supervise

VERSIONS = {"torch": "torch", "deepspeed": "deepspeed", "ipex": "intel-extension-for-pytorch"}
HIGHEST = ("dynamo_breaks", "graphs", "compile_seconds", "step_seconds", "peak_memory_mb")


def run(rig: Rig) -> Result:
    task = rig.task
    assert task.workload is not None
    settings = {
        **task.training,
        "task": "train",
        "stage": task.session.stage,
        "module": str(task.module),
        "builtin": task.workload.module is None,
        "root": str(task.matrix.root),
    }
    with rig.environment.build_cache("cell") as cache:
        with rig.start(settings, cache.folder, task.ranks, distributed=True) as job:
            ending = supervise(job, task.training["timeout"], rig.progress)
        if ending.orderly and ending.status != "error":
            cache.finished()

    row = row_of(rig, ending)
    figures = [state.get("figures", {}) for state in ending.states]
    if not all("graphs" in each for each in figures):
        return Result(row)
    ranks = [[_break(task.name, found) for found in state["breaks"]] for state in ending.states]
    breaks = _union(ranks)
    errors = [each["weight_error"] for each in figures if "weight_error" in each]
    row = row.changed(
        **{name: max(each[name] for each in figures) for name in HIGHEST},
        breaks=len(breaking_lines(breaks)),
        recompiles=max(_total(rank, "recompile") for rank in ranks),
        skipped_frames=max(_total(rank, "skipped_frame") for rank in ranks),
        settled=all(each["settled"] for each in figures),
        weight_error=max(errors, default=None),
    )
    return Result(row, breaks)


def row_of(rig: Rig, ending: Ending) -> Row:
    """The row for how a job ended, with the versions that it really imported."""
    figures = ending.states[0].get("figures", {})
    facts = {name: str(figures[name]) for name in (*VERSIONS, "device") if name in figures}
    row = Row.of(rig.task.key, ending.status, phase=ending.phase, error=ending.error, **facts)
    for column, package in VERSIONS.items():
        ran, installed = facts.get(column), rig.environment.versions.get(package)
        if ran and installed and _release(ran) != _release(installed):
            error = f"{package} {ran} was imported in place of the installed {installed}; check PYTHONPATH"
            return row.changed(status="error", phase="import", error=error)
    return row


def _release(version: str) -> list[str]:
    return re.findall(r"\d+", version)[:3]


def _break(workload: str, found: dict[str, Any]) -> Break:
    return Break(
        workload=workload,
        **{name: one_line(value) if isinstance(value, str) else value for name, value in found.items()},
    )


def _total(breaks: list[Break], kind: str) -> int:
    return sum(found.count for found in breaks if found.kind == kind)


def _union(ranks: list[list[Break]]) -> list[Break]:
    by_count = sorted((found for rank in ranks for found in rank), key=lambda found: found.count)
    highest = {
        (found.kind, found.owner, found.file, found.line, found.function, found.reason): found for found in by_count
    }
    return [highest[key] for key in sorted(highest)]
