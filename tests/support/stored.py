"""Run folders made without running, for the steps after the probe."""

import csv

from tests.support import trajectories
from tests.support.rows import a_check
from tests.support.traces import usual_trace
from zeromatrix.actions.task_run import described
from zeromatrix.cells.definition import Definitions
from zeromatrix.matrix import requirements
from zeromatrix.model.records import Break, Item, Result, Row, breaking_lines
from zeromatrix.protocol.checks import RAN_BEFORE
from zeromatrix.store import runs


def a_break(line, owner="user", file="mine.py", function="forward", **fields):
    fields = {
        "workload": "mlp",
        "kind": "break",
        "count": 1,
        "reason": "call to print",
        "source": f"print({line})",
        **fields,
    }
    return Break(owner=owner, file=file, function=function, line=line, **fields)


def outcomes(suite="unit", **statuses):
    return [
        Item(workload=suite, name=name, status=status, error="boom" * (status == "failed"))
        for name, status in statuses.items()
    ]


def store(
    work,
    session,
    status="passed",
    *,
    workload=None,
    breaks=(),
    items=(),
    checks=None,
    inputs=(),
    trajectory=(),
    conditions=(),
    trace=None,
    swaps=(),
    packages=None,
    started=None,
    log="log\n",
    **fields,
):
    project = work.project
    definitions = Definitions(project)
    chosen = definitions.trial(project.select([session])[0], [requirements.parse(text) for text in swaps])
    task = project.tasks(chosen, [workload] if workload else [])[0]

    count, breaks = (None, ()) if breaks is None else (len(breaking_lines(breaks)), breaks)  # None: it doesn't compile
    if status == "passed" and not task.key.is_suite:
        measured = {"breaks": count, "graphs": 1, "settled": True, "optimizer_steps": 8}
        fields = {**measured, "weight_error": 0.003, **fields}
        checks = (
            [a_check(name, workload=task.name) for name, on in task.checks.items() if on] if checks is None else checks
        )
        trajectory = trajectory or [step.changed(workload=task.name) for step in trajectories.steps()]
        trace = trace or usual_trace()
        conditions = conditions or [each.changed(workload=task.name) for each in trajectories.conditions()]
    result = Result(Row.of(task.key, status), breaks, items, checks or (), inputs, trajectory, conditions, trace)
    result = described(result, task, definitions).with_row(**fields)
    report = {task.name: {"packages": packages or {"torch": "2.0"}, "with": list(swaps)}}
    return runs.write(work.results, runs.Start(started or runs.now()), [result], report, log)[0].row


def assert_opens_whole(released, tables):
    """A released sample gives the tables that lie beside it, and its seven rows need no new run."""
    before = released.stored_bytes()
    released.run("report", expect=1)
    for name in tables:
        with (released.folder / name).open(newline="", encoding="utf-8") as file:
            stored = list(csv.DictReader(file))
        opened = [line for line in released.csv(name) if line.get("detail") != RAN_BEFORE]
        assert [{column: line[column] for column in stored[0]} for line in opened] == stored
    assert released.run("run", "--resume", expect=1).out.count("in an earlier run") == 7
    assert released.stored_bytes() == before
