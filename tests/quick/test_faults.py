"""Faults that need no real stack; tests/real/test_faults.py has the others."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.machine import environments
from tests.support.stored import store
from tests.support.workspace import finish, wait_for


@pytest.fixture
def tiny(work, index):
    index.add("torch", "1.0", code="raise ImportError('tiny')")
    work.matrix({"one": ["torch"]})
    return work


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_an_interrupted_build_is_never_reused(tiny, index, number):
    store(tiny, "cpu-zero2(one)")
    before, index.fault = tiny.stored_bytes(), "stall"
    running = tiny.start("run")
    assert index.stalled.wait(120)
    os.kill(running.pid, number)
    finish(running, -number if number == signal.SIGKILL else 130)
    wait_for(lambda: not tiny.processes(), 30)
    assert environments() == [] and before.items() <= tiny.stored_bytes().items()
    if number != signal.SIGKILL:
        assert (tiny.row()["status"], tiny.row()["phase"]) == ("error", "install") and "interrupted" in tiny.row()[
            "error"
        ]

    index.fault = None
    assert "installing" in tiny.run("run", expect=1).out
    ((folder, _),) = environments()
    assert [path for path in folder.parent.iterdir() if path.is_dir()] == [folder]
    assert not [path for path in (folder.parents[2] / "scratch").iterdir() if path.is_dir()]


def test_a_full_results_disk(tiny, small_disk):
    tiny.results.symlink_to(small_disk.folder)
    tiny.run("run", expect=1)
    before = {path: path.read_bytes() for path in small_disk.folder.rglob("*") if path.is_file()}
    small_disk.fill()
    assert "could not be stored" in (out := tiny.run("run", expect=1).text) and "No space left on device" in out
    small_disk.free()
    assert {path: path.read_bytes() for path in small_disk.folder.rglob("*") if path.is_file()} == before
    tiny.run("run", expect=1)
    assert len(tiny.runs()) == 2


def test_a_full_cache_disk(tiny, small_disk):
    cache = {"ZEROMATRIX_CACHE": str(small_disk.folder / "cache")}
    small_disk.fill()
    tiny.run("run", expect=3, env=cache)
    assert "No space left on device" in tiny.row()["error"]
    small_disk.free()
    tiny.run("run", expect=1, env=cache)
    assert tiny.row()["error"] == "ImportError: tiny"


def test_a_deleted_base_interpreter(tiny, tmp_path):
    """The stack's Python is gone, and its environment's link with it."""
    link = tmp_path / "pythons/python3"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", link.parent], check=True)
    host = {"ZEROMATRIX_HOST_PYTHON": str(link.parent / "bin/python")}
    tiny.matrix({"one": {"inherit": [], "install": ["torch"]}})
    tiny.run("run", expect=1, env=host)
    (link.parent / "bin/python").unlink()
    assert "no usable Python at ZEROMATRIX_HOST_PYTHON" in tiny.run("run", expect=3, env=host).out


def test_resume_runs_only_what_lacks_a_result(tiny):
    tiny.matrix({"one": ["torch"]}, stages=[0, 1, 2, 3])
    store(tiny, "cpu-zero0(one)")
    store(tiny, "cpu-zero1(one)", "error")
    store(tiny, "cpu-zero2(one)", definition="older")
    tiny.run("run", "--resume", expect=1)
    assert [row["status"] for row in tiny.csv()] == ["passed", "failed", "failed", "failed"]
    before = tiny.runs()
    tiny.run("run", "--resume", expect=1)
    assert tiny.runs() == before


def test_one_failing_cell_does_not_stop_the_others_under_nox(tiny):
    tiny.matrix({"one": ["torch"], "two": ["nothing"]}, stages=[2, 3])
    out = tiny.nox("-s", "cpu-zero2", "report", "cpu-zero3(one)", expect=1).out
    assert [row["phase"] for row in tiny.csv()] == ["import", "import", "install", ""]
    assert out.count("| workload |") == 1 and "rerun: nox -s 'cpu-zero2(two)'" in out


def test_a_closed_pipe_loses_no_result(tiny):
    with tiny.start("run") as running:
        running.stdout.close()
        assert (running.stderr.read(), running.wait()) == ("", 1)
    assert tiny.row()["error"] == "ImportError: tiny"


@pytest.mark.parametrize(
    ("code", "obstacle"),
    [
        ("import threading, time\nthreading.Thread(target=time.sleep, args=[60], daemon=True).start()", "a thread"),
        ("device = open('/dev/full')", "opened /dev/full"),
        ("import sys\nsys.path.append('.')\nimport mine", "mine.py"),
    ],
    ids=["thread", "device", "user's file"],
)
def test_a_stack_whose_import_would_not_survive_a_fork_starts_afresh(work, index, code, obstacle):
    compiler = ["torch._dynamo", "torch._inductor.compile_fx"]
    index.add("torch", "1.0", code=f"import sys\nsys.modules.update(dict.fromkeys({compiler}, sys))")
    index.add("deepspeed", "1.0", code=code)
    index.add("setuptools", "1.0")
    work.write("mine.py", "")
    work.matrix({"one": ["torch", "deepspeed"]}, backend="none")
    work.run("run", expect=3)
    log = (work.runs()[0] / "log.txt").read_text()
    assert obstacle in log.partition("each rank imports the stack itself")[2].splitlines()[0]
    assert "forked from" not in log and work.row()["deepspeed"] == "1.0"
