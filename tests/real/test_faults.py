"""After any fault: the cause is named, nothing earlier is changed, nothing is left, and the next run works."""

import os
import signal

import pytest

from tests.support.models import module, plant
from tests.support.stored import store
from tests.support.workspace import finish, shipped_stack, wait_for

pytestmark = pytest.mark.real
full = pytest.mark.full
# It leaves the process group and drops its variables, as no well-behaved child would.
WAIT = """
def wait():
    if os.path.exists("stall"):
        child = subprocess.Popen(["/bin/sleep", "900"], start_new_session=True, env={})
        pathlib.Path("child.tmp").write_text(str(child.pid))
        os.rename("child.tmp", "child")
        time.sleep(900)
"""
STALLS = {
    "import": {"top": WAIT + "wait()"},
    "init": {"top": WAIT, "model": "wait()"},
    "train": {"top": WAIT, "batch": "wait()"},
    "numerics": {"top": WAIT, "model": 'if calls.count("model") > 1:\n    wait()'},
}


def assert_nothing_left(work):
    wait_for(lambda: not work.processes(), 30)
    if (work.folder / "child").exists():
        wait_for(lambda: not os.path.exists(f"/proc/{(work.folder / 'child').read_text()}"), 30)


@pytest.mark.parametrize(
    "phase", [*(pytest.param(each, marks=full) for each in ("import", "init", "train")), "numerics"]
)
def test_signals_at_each_phase(real, phase):
    plant(real, module(**STALLS[phase]), writes=["."])
    store(real, "cpu-zero2(torch2.13)", "failed")
    real.write("stall", "")
    for number, cause in ((signal.SIGKILL, None), (signal.SIGTERM, "SIGTERM"), (signal.SIGINT, "Ctrl-C")):
        before = real.stored_bytes()
        (real.folder / "child").unlink(missing_ok=True)
        running = real.start("run")
        wait_for((real.folder / "child").exists)
        os.killpg(running.pid, number)
        finish(running, 130 if cause else -signal.SIGKILL)
        assert_nothing_left(real)
        assert before.items() <= real.stored_bytes().items()
        if cause:
            # Phase `numerics` is for wrong figures only.
            expected = ("error", "train" if phase == "numerics" else phase, f"interrupted by {cause}")
            assert tuple(real.row()[name] for name in ("status", "phase", "error")) == expected
        else:
            assert real.stored_bytes() == before
    (real.folder / "stall").unlink()
    real.run("run")


@full
def test_ctrl_c_under_nox_stops_the_other_cells_and_updates_the_matrix(real):
    plant(real, module(**STALLS["train"]), writes=["."], stages=[2, 3])
    real.write("stall", "")
    running = real.start(module="nox")
    wait_for((real.folder / "child").exists)
    os.killpg(running.pid, signal.SIGINT)
    finish(running, 130)
    assert [row["status"] for row in real.csv()] == ["error", "skipped"]
    assert_nothing_left(real)


ENDINGS = {
    "exception": (module(batch="raise KeyError('lost')"), "failed", "train", "KeyError: 'lost'"),
    "exit": (module(model="exit(0)"), "failed", "init", "exit(0) called at"),
    "hard-exit": (
        module(batch="print('last words'); os._exit(0)"),
        "failed",
        "train",
        "code 0 and no result (step 1 of 8); last output: last words",
    ),
    "segfault": (module(batch="ctypes.string_at(0)"), "failed", "train", "SIGSEGV"),
    "oom": (module(batch="os.kill(os.getpid(), 9)"), "error", "train", "when memory runs out"),
    "disk": (module(batch="open('/dev/full', 'wb', 0).write(b'x')"), "error", "train", "No space left on device"),
    "syntax": ("def model(:", "error", "import", "syntax.py can't be loaded: SyntaxError"),
    "no-batch": ("def model(): pass", "error", "import", "defines no batch()"),
    "edited": (module(top="open(__file__, 'a').write('#')"), "error", "import", "its files changed while it ran"),
    "fine": (module(), "passed", "", ""),
}


def test_each_ending_gets_its_row_and_stops_no_other(real):
    for name, (text, *_) in ENDINGS.items():
        real.write(f"{name}.py", text)
    real.matrix(
        {"torch2.13": shipped_stack("torch2.13")},
        workloads={name: {"module": f"{name}.py", "writes": ["edited.py"]} for name in ENDINGS},
        numerics=False,
    )
    done = real.run("run", "--json", expect=1)
    for row in done.json:
        _, status, phase, words = ENDINGS[row["workload"]]
        assert (row["status"], row["phase"]) == (status, phase) and words in row["error"], row
        assert (row["breaks"] is None) == (status != "passed")
    assert len(done.json) == len(ENDINGS)
    assert "rerun: zeromatrix run 'cpu-zero2(torch2.13)' --workload segfault" in done.err
    assert "KeyError: 'lost'" in (real.runs()[0] / "log.txt").read_text()
    assert_nothing_left(real)


@pytest.mark.parametrize(
    "moved",
    [
        "del torch._dynamo.output_graph.OutputGraph.compile_subgraph",
        # Still there under the old name, but no longer what Dynamo uses.
        "torch._dynamo.output_graph.OutputGraph = type('Old', (torch._dynamo.output_graph.OutputGraph,), {})",
        "torch._dynamo.utils.counters = __import__('collections').defaultdict(__import__('collections').Counter)",
        "torch._dynamo.config.disable = True",
    ],
    ids=["removed", "bypassed", "counter moved", "switched off"],
)
def test_moved_dynamo_internals_are_an_error_never_zero_breaks(real, moved):
    plant(real, module(top=f"import torch._dynamo\n{moved}"))
    real.run("run", expect=3)
    assert (real.row()["status"], real.row()["breaks"]) == ("error", "") and "internals" in real.row()["error"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("ctypes.string_at(0)", "rank 1: crashed with SIGSEGV"),
        ("os._exit(0)", "rank 1: exited with code 0"),
        pytest.param("1 / 0", "rank 1: ZeroDivisionError", marks=full),
    ],
)
def test_one_of_two_ranks_dying(real, fault, words):
    plant(real, module(batch=f'if RANK == 1 and calls.count("batch") == 2:\n    {fault}'), ranks=2)
    real.run("run", expect=1)
    assert real.row()["phase"] == "train" and words in real.row()["error"]
    assert_nothing_left(real)


@full
def test_one_of_two_ranks_hanging(real):
    plant(real, module())
    real.run("run")  # so that the time limit below is not spent on a first import
    plant(real, module(top=WAIT, batch="if RANK == 1:\n    wait()"), ranks=2, timeout=30)
    real.write("stall", "")
    real.run("run", expect=1)
    assert real.row()["phase"] == "train" and "timed out after 30 s" in real.row()["error"]
    assert "in wait" in (real.runs()[-1] / "log.txt").read_text()
    assert_nothing_left(real)


def test_a_flood_of_output_is_cut(real):
    plant(real, module(model="for _ in range(100):\n    sys.stdout.write('x' * 1_000_000)"), numerics=False)
    real.run("run")
    log = real.runs()[0] / "log.txt"
    assert log.stat().st_size < 3 << 20 and "characters left out" in log.read_text()


def test_a_missing_compiler_is_an_error(real):
    plant(real, module(forward="x = x.sin() + 1"), backend="inductor", env={"CXX": "/no/such/compiler"})
    real.run("run", expect=3)
    assert "compiler" in real.row()["error"].lower()
