"""Cores and devices are served in order."""

import os
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.support import machine
from zeromatrix.actions import task_run
from zeromatrix.base.log import Log
from zeromatrix.devices import leases, turns

WAITER = """
import sys
from pathlib import Path
from zeromatrix.cells.project import Project
from zeromatrix.devices import leases
project = Project.load(Path("matrix.yaml"))
(task,) = project.tasks(next(session for session in project.sessions if session.stack.name == "wide"))
with leases.lease(leases.Needs.of(task), sys.argv[1:], lambda text: print(text, flush=True)):
    print("served", flush=True)
"""


class HasToWaitError(Exception):
    pass


def refuse_to_wait(text):
    raise HasToWaitError(text)


@pytest.fixture
def two_cores(monkeypatch, tmp_path):
    before = os.sched_getaffinity(0)
    if len(before) < 2:
        pytest.skip("needs two cores")
    monkeypatch.setenv("SLURM_JOB_ID", f"{os.getpid()}{tmp_path.name}")  # devices of its own, apart from other tests'
    os.sched_setaffinity(0, sorted(before)[:2])
    yield
    os.sched_setaffinity(0, before)


@pytest.fixture(params=["cpu", "xpu"])
def queue(request, work, two_cores):
    """One of two places is held, and another process waits for both."""
    machine.add_xpus(2)
    work.matrix({"narrow": ["torch"], "wide": {"install": ["torch"], "ranks": 2}}, request.param)
    project, devices = work.project, ["0", "1"] if request.param == "xpu" else []
    (narrow,) = project.tasks(next(session for session in project.sessions if session.stack.name == "narrow"))
    with ExitStack() as running, ExitStack() as first:
        first.enter_context(leases.lease(leases.Needs.of(narrow), devices, refuse_to_wait))
        command = [sys.executable, "-c", WAITER, *devices]
        wide = running.enter_context(subprocess.Popen(command, cwd=work.folder, stdout=subprocess.PIPE, text=True))
        running.callback(wide.kill)
        said = wide.stdout.readline()
        assert said.startswith("waiting for a") and f"held by {narrow.key} (process {os.getpid()})" in said
        yield first, wide, lambda: leases.lease(leases.Needs.of(narrow), devices, refuse_to_wait)


def test_a_narrow_cell_does_not_overtake_a_wide_one(queue):
    first, wide, later = queue
    with pytest.raises(HasToWaitError), later():
        pass
    first.close()
    assert wide.communicate()[0].endswith("served\n")


def test_a_dead_waiter_blocks_nobody(queue):
    _, wide, later = queue
    wide.kill()
    wide.wait()
    with later() as devices:
        assert devices in ([], ["1"])


def test_a_rows_time_leaves_the_wait_out_and_its_report_names_its_libraries(work, index, monkeypatch):
    index.add("torch", "1.0", code="raise ImportError('ends the row')")
    index.add("timm", "1.0")
    index.add("six", "1.0")
    work.write("mine.py", "import os, timm.layers\n")
    work.matrix({"one": ["torch", "timm", "six"]}, workloads={"mine": {"module": "mine.py"}})
    clock, take = SimpleNamespace(now=0.0), turns.take

    def take_after_an_hour(folder, names, count, *more):
        clock.now += 3600 * count
        return take(folder, names, count, *more)

    monkeypatch.setattr(turns, "take", take_after_an_hour)
    monkeypatch.setattr(task_run, "time", SimpleNamespace(monotonic=lambda: clock.now))
    project = work.project
    run = task_run.TaskRun(project, project.tasks(project.sessions[0])[0], task_run.Installing(), Log(), print)
    row = run.run().row
    assert (row.phase, row.seconds, clock.now, run.report["libraries"]) == ("import", 0, 3600, "timm")
