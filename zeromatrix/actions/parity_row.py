"""Derives a row of the parity suite from the stored runs of its experiments."""

import json
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from zeromatrix.actions.run_maker import RunMaker, command_runs
from zeromatrix.actions.task_run import Installing, described
from zeromatrix.axes.table import RELOAD
from zeromatrix.base.errors import Interrupted
from zeromatrix.base.files import read_json
from zeromatrix.base.log import Log
from zeromatrix.base.text import printable
from zeromatrix.cells.definition import Definitions
from zeromatrix.cells.project import Project
from zeromatrix.comparison.reach import why_not_later
from zeromatrix.comparison.trace import opened
from zeromatrix.experiments.attempt import AxisResult
from zeromatrix.experiments.ending import ending_check
from zeromatrix.experiments.parity import judge_axes
from zeromatrix.experiments.runs import Runs
from zeromatrix.experiments.spec import RunSpec, Side
from zeromatrix.kinds.conditions import LAUNCHER_RANKS
from zeromatrix.kinds.parity import LATER_STEPS, ParityTask
from zeromatrix.model.records import STAGE, Check, Item, Result, Row
from zeromatrix.pages.terminal import Terminal
from zeromatrix.protocol.changes import FINISHING, switched

# What the cell's own row says of compiling.
COMPILE_COLUMNS = ("breaks", "dynamo_breaks", "graphs", "model_graphs", "recompiles", "skipped_frames", "settled")


class ParityRow(NamedTuple):
    result: Result
    # All that each axis saw, of which the row keeps only the words.
    axes: dict[str, AxisResult]
    # The environment of the user's own run.
    report: dict[str, Any]


def own_run(project: Project, task: ParityTask) -> RunSpec:
    cell = task.cell
    return RunSpec(Side(project, cell), saves=cell.can_restart and "restart" in task.axes, may_shorten_epochs=True)


def in_session(
    project: Project, task: ParityTask, installing: Installing, log: Log, terminal: Terminal, *, resume: bool
) -> tuple[Result, dict[str, Any]]:
    with command_runs(RunMaker(terminal, installing), resume=resume) as (runs, _):
        try:
            derived = derive(project, task, own_run(project, task), runs, log)
        except Interrupted as interrupt:
            row = Row.of(task.key, "error", phase="train", error=str(interrupt))
            return described(Result(row), task, Definitions(project)), {}
    return derived.result, derived.report


def derive(project: Project, task: ParityTask, spec: RunSpec, runs: Runs, log: Log) -> ParityRow:
    """`spec` is the user's own run. The log names each run's own, and repeats those that didn't pass."""
    started, earlier = time.monotonic(), {result.row.run for result in runs.results}
    axes = judge_axes(task.axes, spec, runs, task.own_gates, must_apply=bool(task.only))
    (own_result,) = runs.get(spec)
    checks = list(own_result.checks)
    if RELOAD in axes and task.cell.kind == "script" and not task.cell.why_no_ending:
        checks.append(ending_check(own_result, *runs.get(spec.changed(switched(FINISHING)))))
    made = [own_result, *(result for result in runs.results if result.row.run not in {*earlier, own_result.row.run})]
    _write_log(project, made, log)
    if axes and own_result.trace and (why := why_not_later(own_result, opened(own_result.trace))):
        why = "; ".join(filter(None, [why, opened(own_result.trace).engines[0].header.schedule_cut]))
        checks.append(Check(workload=task.name, name=LATER_STEPS, status="skipped", detail=why))
    seconds = time.monotonic() - started + ((own_result.row.seconds or 0) if own_result.row.run in earlier else 0)
    row = own_result.row.changed(
        **task.key._asdict(),
        **dict.fromkeys(COMPILE_COLUMNS),
        compile_error="",
        seconds=round(seconds, 1),
        discarded=max((run.row.discarded for run in made), key=len),
    )
    result = Result(
        row,
        sample=own_result.sample,
        items=[_item(task.name, name, axis) for name, axis in axes.items()],
        checks=[check.changed(workload=task.name) for check in checks],
        inputs=[read.changed(workload=task.name) for read in own_result.inputs],
        conditions=[
            one.changed(workload=task.name)
            for one in own_result.conditions
            if one.name in (STAGE, LAUNCHER_RANKS) or one.kind == "adaptation"
        ],
    )
    result = described(result, task, Definitions(project)).with_row(ranks=own_result.row.ranks)
    report = read_json(project.results / "runs" / own_result.row.run / "environment.json") if own_result.row.run else {}
    return ParityRow(
        result._replace(inputs=list(dict.fromkeys(result.inputs))), axes, report.get(own_result.row.workload, {})
    )


def _write_log(project: Project, made: Sequence[Result], log: Log) -> None:
    for row in (result.row for result in made if result.row.run):
        log.write(f"--- {row.key}: {row.status}; its log is runs/{row.run}/log.txt ---")
        if row.status != "passed":
            log.write((project.results / "runs" / row.run / "log.txt").read_text("utf-8"))


def _item(workload: str, name: str, axis: AxisResult) -> Item:
    first = axis.difference
    return Item(
        workload=workload,
        name=name,
        status=axis.status,
        error=" ".join(printable(axis.detail).split()),
        cause=axis.reason.value if axis.reason else "",
        figure=first.figure if first else None,
        difference=json.dumps(first.as_json()) if first else "",
    )
