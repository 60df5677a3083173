"""Run folders made without running, for the steps after the probe."""

from zeromatrix.actions.task_run import described
from zeromatrix.cells.definition import Definitions
from zeromatrix.matrix import requirements
from zeromatrix.model.records import Break, Item, Result, Row, breaking_lines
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
    if status == "passed" and task.workload:
        fields = {"breaks": len(breaking_lines(breaks)), "settled": True, "weight_error": 0.003, **fields}
    result = described(Result(Row.of(task.key, status), breaks, items), task, definitions)
    result = result._replace(row=result.row.changed(**fields))
    report = {task.name: {"packages": packages or {"torch": "2.0"}, "with": list(swaps)}}
    return runs.write(work.results, runs.Start(started or runs.now()), [result], report, log)[0].row
