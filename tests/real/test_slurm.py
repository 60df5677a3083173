import os
import signal

import pytest

from tests.support import machine
from tests.support.slurm import ask, cluster
from tests.support.workspace import finish, shipped_stack, tool, wait_for


@pytest.fixture(autouse=True)
def slurm(monkeypatch):
    with cluster(monkeypatch):
        yield


@pytest.mark.real
@pytest.mark.full
def test_real_cells_run_and_resume(real):
    real.matrix({"torch2.13": shipped_stack("torch2.13")}, stages=[1, 2], slurm={"partition": "main", "time": "20:00"})
    real.run("run", "--slurm", "--install-first", "cpu-zero1")
    out = real.run("run", "--slurm", "--resume").out
    assert out.count("submitted as job") == 1
    assert [(row["status"], row["graphs"]) for row in real.csv()] == [("passed", "1")] * 2
    assert len(real.runs()) == 2
    assert set(ask("squeue", "-h", "-t", "all", "-o", "%P,%l,%T").split()) == {"main,20:00,COMPLETED"}


@pytest.fixture
def stalling(work, index):
    index.add(
        "torch",
        "1.0",
        code=f"import pathlib, time\npathlib.Path({str(work.folder / 'running')!r}).touch()\ntime.sleep(900)",
    )
    return work


@pytest.mark.parametrize("partition", ["main", "closed"], ids=["running", "pending"])
def test_a_cancelled_job_is_an_error_with_slurms_reason(stalling, partition):
    stalling.matrix({"one": ["torch"]}, slurm={"partition": partition})
    running = stalling.start("run", "--slurm")
    job = wait_for(lambda: ask("squeue", "-h", "-o", "%i"))
    if partition == "main":
        wait_for((stalling.folder / "running").exists)
    ask("scancel", job)
    finish(running, 3)
    assert stalling.row()["status"] == "error" and f"Slurm job {job} ended as CANCELLED" in stalling.row()["error"]
    assert len(stalling.runs()) == 1
    wait_for(lambda: not stalling.processes(), 60)


@pytest.mark.full
def test_a_job_out_of_time_is_an_error(stalling):
    stalling.matrix({"one": ["torch"]}, slurm={"time": "1"})
    stalling.run("run", "--slurm", expect=3)
    assert "ended as TIMEOUT" in stalling.row()["error"]


def test_ctrl_c_cancels_what_was_submitted(stalling):
    stalling.matrix({"one": ["torch"]}, stages=[0, 1, 2])
    running = stalling.start("run", "--slurm")
    wait_for((stalling.folder / "running").exists)
    wait_for(lambda: len(ask("squeue", "-h", "-o", "%i").split()) == 3)
    running.send_signal(signal.SIGINT)
    finish(running, 130)
    wait_for(lambda: ask("squeue", "-h", "-t", "all", "-o", "%T").split() == ["CANCELLED"] * 3, 60)
    assert all("was cancelled: interrupted by Ctrl-C" in row["error"] for row in stalling.csv())


def test_a_refused_job_is_an_error(work):
    work.matrix({"one": ["torch"]}, slurm={"partition": "nowhere"})
    work.run("run", "--slurm", expect=3)
    assert "Slurm refused the job" in work.row()["error"] and "partition" in work.row()["error"]


def test_a_job_gets_its_gpus_and_needs_no_index_after_installing_first(work, index):
    index.add("torch", "1.0", code="import os\nraise ImportError(os.environ['CUDA_VISIBLE_DEVICES'])")
    work.matrix({"one": ["torch"]}, "cuda", ranks=2)
    work.run("run", "--install-only")
    index.files.clear()
    work.run("run", "--slurm", expect=3)
    assert "no cuda device" in work.row()["error"]
    for number in range(4):
        machine.put(f"dev/nvidia{number}")
    work.run("run", "--slurm", "--install-first", expect=1)
    assert work.row()["error"].endswith("ImportError: 0,1")


def test_a_job_that_slurm_has_forgotten_is_an_error(work):
    work.matrix({"one": ["torch"]}, slurm={"partition": "closed"})
    work.write("bin/squeue", "#!/bin/sh\n").chmod(0o755)
    work.run("run", "--slurm", expect=3, env={"PATH": f"{work.folder / 'bin'}:{os.environ['PATH']}"})
    assert "ended as LOST" in work.row()["error"]


def test_the_users_own_filters_and_a_named_cluster_lose_no_job(work, index):
    index.add("torch", "1.0", code="import time\ntime.sleep(2)\nraise ImportError('it ran')")
    work.matrix({"one": ["torch"]})
    work.write("bin/sbatch", f'#!/bin/sh\necho "$({tool("sbatch")} "$@");tests"\necho "a word from the site"\n').chmod(
        0o755
    )
    filters = {"SQUEUE_PARTITION": "closed", "SQUEUE_NAMES": "other"}
    work.run("run", "--slurm", expect=1, env={"PATH": f"{work.folder / 'bin'}:{os.environ['PATH']}", **filters})
    assert work.row()["error"] == "ImportError: it ran"


def test_a_job_on_another_cluster_is_asked_for_there(work):
    work.matrix({"one": ["torch"]})
    work.write("bin/sbatch", "#!/bin/sh\necho '7;far'\n").chmod(0o755)
    work.write("bin/squeue", '#!/bin/sh\ncase "$*" in *--clusters=far) echo "7|TIMEOUT|None";; esac\n').chmod(0o755)
    work.run("run", "--slurm", expect=3, env={"PATH": f"{work.folder / 'bin'}:{os.environ['PATH']}"})
    assert "job 7 ended as TIMEOUT" in work.row()["error"]
