"""Benchmarks of many cells and many runs; they need no torch."""

import sys
from collections.abc import Iterator
from pathlib import Path

from bench.timing import STACK, ZEROMATRIX, Figure, medians, timed, write_matrix
from zeromatrix.actions.task_run import described
from zeromatrix.cells.definition import Definitions
from zeromatrix.cells.project import Project
from zeromatrix.model.records import Break, Result, Row
from zeromatrix.store import runs
from zeromatrix.store.merge import merge as merge_runs

# What 0.3.0 took on the machine of docs/performance.md.
REPORT_SECONDS = 26.8


def listing(folder: Path) -> Iterator[Figure]:
    write_matrix(folder, {f"stack{number}": STACK for number in range(250)}, stages=[0, 1, 2, 3])
    (folder / "noxfile.py").write_text("from zeromatrix.sessions import register\nregister(__file__)\n")
    own, through_nox = medians([[*ZEROMATRIX, "list"], [sys.executable, "-m", "nox", "--list"]], folder)
    yield Figure("`zeromatrix list`, 1,000 cells", f"{own:.2f} s", "1 s", own < 1)
    yield Figure("`nox --list`, 1,000 cells", f"{through_nox:.2f} s", "2 s", through_nox < 2)


def merge(folder: Path) -> Iterator[Figure]:
    """Made-up runs of 100 cells, each with 25 breaks and a log of 20 kB."""
    write_matrix(folder, {f"stack{number}": STACK for number in range(25)}, stages=[0, 1, 2, 3])
    project = Project.load(folder / "matrix.yaml")
    breaks = [
        Break(
            workload="mlp",
            kind="break",
            owner="deepspeed",
            file="a.py",
            function="f",
            line=line,
            count=1,
            reason="r" * 100,
        )
        for line in range(25)
    ]
    definitions = Definitions(project)
    tasks = [task for session in project.select([]) for task in project.tasks(session)]
    results = [
        described(Result(Row.of(task.key, "passed", breaks=25, settled=True), breaks), task, definitions)
        for task in tasks
    ]
    timings = []
    for count in (1_000, 10_000):
        for number in range(len(runs.folders(project.results)), count):
            runs.write(project.results, runs.Start(), [results[number % len(results)]], {}, "log line\n" * 2200)
        timings.append(sorted(timed([*ZEROMATRIX, "report"], folder) for _ in range(3))[1])
    few, many = timings
    ratio = many.seconds / few.seconds
    yield Figure(
        "merging 10,000 runs, against 1,000",
        f"{many.seconds:.1f} s against {few.seconds:.1f} s: {ratio:.1f}x",
        "12x and 20 s",
        ratio <= 12 and many.seconds < 20,
    )
    yield Figure("memory for merging 10,000 runs", f"{many.peak_mb:.0f} MB", "500 MB", many.peak_mb < 500)


def report(folder: Path) -> Iterator[Figure]:
    """A real ZeRO-2 row and a real ZeRO-3 row, stored again for each of 5,000 stacks."""
    write_matrix(folder, {"one": STACK}, stages=[2, 3], backend="eager")
    timed([*ZEROMATRIX, "--results", "real", "run"], folder)
    real = merge_runs(Project.load(folder / "matrix.yaml", folder / "real"))
    samples = {result.row.stage: result for result in real.results.values() if result.row.run}
    write_matrix(folder, {f"stack{number}": STACK for number in range(5_000)}, stages=[2, 3], backend="eager")
    project = Project.load(folder / "matrix.yaml")
    definitions = Definitions(project)
    for task in (task for session in project.select([]) for task in project.tasks(session)):
        sample = samples[task.key.stage]
        result = described(sample.with_row(stack=task.stack.name), task, definitions)
        log = (real.runs[sample.row.run].folder / "log.txt").read_text("utf-8")
        runs.write(project.results, runs.Start(), [result], {task.name: real.environment(sample.row)}, log)
    seconds = sorted(timed([*ZEROMATRIX, "report"], folder).cpu_seconds for _ in range(3))[1]
    yield Figure(
        "`report` of 10,000 cells", f"{seconds:.1f} s of CPU", f"{REPORT_SECONDS} s", seconds <= REPORT_SECONDS
    )
