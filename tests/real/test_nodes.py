"""One cell over two nodes of a real Slurm."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support import machine
from tests.support.scripts import checks, failed_checks, loop, scripts
from tests.support.slurm import ask, cluster
from tests.support.workspace import MARK, finish, wait_for

BOTH = {"nodes": 2, "slurm": {"partition": "both"}}
# A torch that notes where it is, and waits for the test. Then it fails as a rank does whose peer is gone.
WATCHED = """
import json, os, pathlib, time
pathlib.Path(f"rank{os.environ['RANK']}.tmp").write_text(json.dumps(dict(os.environ)))
os.rename(f"rank{os.environ['RANK']}.tmp", f"rank{os.environ['RANK']}.json")
while not os.path.exists("go"):
    time.sleep(0.05)
raise ImportError("Connection closed by peer")
"""


@pytest.fixture(autouse=True)
def slurm(monkeypatch):
    with cluster(monkeypatch):
        yield


@pytest.fixture
def watched(work, index):
    index.add("torch", "1.0", code=WATCHED)
    return work


def ranks_of(work, count):
    wait_for(lambda: len(list(work.folder.glob("rank*.json"))) == count, 120)
    return [json.loads((work.folder / f"rank{rank}.json").read_text()) for rank in range(count)]


def in_allocation(work, *options, words=("run",)):
    command = ["salloc", "--partition=both", *options, sys.executable, "-m", "zeromatrix", *words]
    return subprocess.Popen(
        command,
        cwd=work.folder,
        env={**os.environ, MARK: str(work.folder)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def agent_on(work, node):
    (agent,) = [
        each
        for each in work.processes()
        if each.info["cmdline"][1:] == ["-m", "zeromatrix.probing.agent"]
        and each.info["environ"]["SLURMD_NODENAME"] == node
    ]
    return agent


def test_each_rank_learns_its_own_place_and_gets_its_nodes_devices(watched):
    for number in range(4):
        machine.put(f"dev/nvidia{number}")
    watched.matrix({"one": ["torch"]}, "cuda", ranks=2, **BOTH)
    running = watched.start("run", "--slurm", env={"PMI_RANK": "7", "HLS_MODULE_ID": "3"})
    ranks = ranks_of(watched, 4)
    (watched.folder / "go").touch()
    finish(running, 1)
    names = ("SLURMD_NODENAME", "LOCAL_RANK", "CROSS_RANK", "SLURM_PROCID", "CUDA_VISIBLE_DEVICES")
    assert [" ".join(rank[name] for name in names) for rank in ranks] == [
        "first 0 0 0 0,1",
        "first 1 0 1 0,1",
        "second 0 1 2 0,1",
        "second 1 1 3 0,1",
    ]
    assert {(rank["WORLD_SIZE"], rank["LOCAL_SIZE"], rank["MASTER_ADDR"]) for rank in ranks} == {
        ("4", "2", "127.0.0.1")
    }
    assert not any(name in rank for rank in ranks for name in ("PMI_RANK", "HLS_MODULE_ID"))
    assert (watched.row()["status"], watched.row()["nodes"], watched.row()["ranks"]) == ("failed", "2", "4")
    assert "[rank 3] ImportError" in (watched.runs()[0] / "log.txt").read_text()


@pytest.mark.parametrize("how", ["killed", "down", pytest.param("frozen", marks=pytest.mark.full)])
def test_a_lost_node_is_an_error_and_leaves_nothing_running(watched, how):
    watched.matrix({"one": ["torch"]}, **BOTH)
    running = watched.start("run", "--slurm")
    ranks_of(watched, 2)
    if how == "down":
        ask("scontrol", "update", "NodeName=second", "State=DOWN", "Reason=test")
    else:
        agent = agent_on(watched, "second")
        for process in (agent, *agent.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL if how == "killed" else signal.SIGSTOP)
        (watched.folder / "go").touch()
    finish(running, 3)
    assert watched.row()["status"] == "error"
    assert re.search("the node second was lost|ended as NODE_FAIL", watched.row()["error"])
    wait_for(lambda: not watched.processes(), 90)


@pytest.mark.parametrize(("nodes", "places"), [(2, ["first", "second"]), (1, ["first"])])
def test_run_uses_the_allocation_that_the_user_holds(watched, nodes, places):
    watched.matrix({"one": ["torch"]}, nodes=nodes)
    (watched.folder / "go").touch()
    finish(in_allocation(watched, "--nodes=2"), 1)
    assert [rank["SLURMD_NODENAME"] for rank in ranks_of(watched, nodes)] == places
    assert len(ask("squeue", "-h", "-t", "all", "-o", "%i").split()) == 1


def test_killing_zeromatrix_ends_the_ranks_on_every_node(watched):
    watched.matrix({"one": ["torch"]}, nodes=2)
    job = ask("sbatch", "--parsable", "--partition=both", "--nodes=2", "--output=/dev/null", "--wrap=sleep 600")
    wait_for(lambda: ask("squeue", "-h", "-o", "%T") == "RUNNING", 60)
    running = watched.start("run", env={"SLURM_JOB_ID": job, "SLURM_JOB_NODELIST": "first,second"})
    ranks_of(watched, 2)
    running.kill()
    running.communicate()
    wait_for(lambda: not watched.processes(), 60)
    assert ask("squeue", "-h", "-o", "%T") == "RUNNING"


def test_without_enough_nodes_nothing_runs_on_fewer(watched):
    watched.matrix({"one": ["torch"]}, nodes=2)
    assert "it needs 2 nodes: use `zeromatrix run --slurm`" in watched.run("run", expect=3).out
    assert "has 1 node" in finish(in_allocation(watched, "--nodes=1"), 3).out
    assert watched.runs() == []


@pytest.mark.real
def test_a_real_script_passes_every_check_on_two_nodes(real):
    sharing = (
        "torch.save(1, f'rank{engine.global_rank}.pt'); torch.distributed.barrier(); "
        "assert torch.load(f'rank{1 - engine.global_rank}.pt') == 1"
    )
    scripts(real, {"loop": loop("--plant", sharing)}, stages=[3], **BOTH)
    real.run("run", "--slurm", "--install-first")
    assert not list(real.folder.glob("*.pt"))
    assert {check["status"] for check in checks(real).values()} == {"passed"}
    assert (real.row()["nodes"], real.row()["ranks"]) == ("2", "2")


@pytest.mark.real
@pytest.mark.full
def test_a_release_that_loses_gradients_fails_on_two_nodes(real):
    scripts(real, {"loop": loop()}, "torch2.8", **BOTH)
    real.run("run", "--slurm", "--with", "deepspeed==0.18.2", expect=1)
    assert "gradients" in failed_checks(real, stack="torch2.8+deepspeed-0.18.2")


@pytest.mark.real
@pytest.mark.full
def test_a_module_and_the_features_suite_run_on_two_nodes(real):
    cases = ["stage=2 accumulation=3", "stage=1 accumulation=3 overlap_comm=on model=unused"]
    scripts(real, {"mlp": {}}, features={"cases": cases}, **BOTH)
    real.run("run", "--slurm", "cpu-zero2", "cpu-features", expect=1)
    assert {check["status"] for check in checks(real).values()} == {"passed"}
    # The second fault needs two ranks.
    assert [case["status"] for case in real.csv("features.csv")] == ["passed", "failed"]
