"""A submitter whose shared disk shows a job's run folder late. tests/real/test_slurm.py has a real Slurm."""

import shlex
import time

import pytest

from zeromatrix.actions import run, slurm
from zeromatrix.base.log import Log
from zeromatrix.cells.definition import Definitions
from zeromatrix.model.records import Result, Row
from zeromatrix.pages.terminal import Terminal
from zeromatrix.store import runs
from zeromatrix.store.merge import merge


@pytest.fixture
def job(work):
    work.matrix({"one": ["torch"]})
    project = work.project
    submitted = slurm.Submission(run.plan(project, project.select([]), run.Options())[0], id="7", state="FAILED")
    submitted.polled = time.monotonic()
    return submitted


def own_run(project, job):
    """The job starts now; calling the result makes its run folder show."""
    start, (task,) = runs.Start(id=job.start.id), job.plan.tasks
    result = slurm.described(Result(Row.of(task.key, "failed", phase="train")), task, Definitions(project))
    return lambda *_: run.store(project, start, [result], {}, Log(), Terminal())


def test_the_submitter_waits_for_the_run_of_a_job_that_failed(work, job, monkeypatch):
    monkeypatch.setattr(slurm.time, "sleep", own_run(work.project, job))
    assert [row.status for row in slurm._gather(work.project, job, "it ended", Terminal())] == ["failed"]


def test_a_run_that_shows_too_late_still_outranks_the_placeholder(work, job, monkeypatch):
    monkeypatch.setattr(slurm, "VISIBLE_SECONDS", 0)
    show = own_run(work.project, job)
    slurm._gather(work.project, job, "it ended", Terminal())
    assert merge(work.project).rows[0].status == "error"
    show()
    assert merge(work.project).rows[0].status == "failed"


def test_a_job_finds_the_submitters_checkout_from_any_folder(work, job, monkeypatch, tmp_path):
    monkeypatch.chdir(work.folder)
    wrap = slurm.sbatch_arguments(work.project, job, run.Options(swaps=["./my lib[dev]"]))[-1]
    swaps = [word.removeprefix("--with=") for word in shlex.split(wrap) if word.startswith("--with=")]
    monkeypatch.chdir(tmp_path)
    (found,) = run.Options(swaps=swaps).requirements
    assert (found.path, found.extras) == (str(work.folder / "my lib"), "[dev]")
