"""Rows that are forked from one import of the stack measure what fresh processes do, and share nothing."""

import json

import psutil
import pytest

from tests.support.models import module, plant
from tests.support.workspace import ROOT, finish, shipped_stack, wait_for

pytestmark = pytest.mark.real
FORKED = "forked from a process that has imported the stack"
NOTE = """
import json, random, numpy
seen = {
    "parent": os.getppid(),
    "marked": hasattr(torch, "mark") or "MARK" in os.environ,
    "left": pathlib.Path("left").exists() and __import__("psutil").pid_exists(int(pathlib.Path("left").read_text())),
}
torch.mark = os.environ["MARK"] = "1"
print("I am", __name__, file=sys.stderr)
with open("seen", "a") as file:
    print(json.dumps(seen), file=file)
"""
STRAY = """
if not pathlib.Path("left").exists():
    pathlib.Path("left").write_text(str(subprocess.Popen(["/bin/sleep", "900"], start_new_session=True).pid))
"""


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_rows_share_one_import_and_nothing_else(real):
    running = "psutil.Process(int(pathlib.Path('left').read_text())).status() != 'zombie'"
    real.write("first.py", module(top=NOTE + STRAY, batch="os._exit(0)"))
    real.write("second.py", module(top=f"{NOTE}import psutil\nassert not (seen['left'] and {running})"))
    workloads = {name: {"module": f"{name}.py", "writes": ["seen", "left"]} for name in ("first", "second")}
    real.matrix({"torch2.13": shipped_stack("torch2.13")}, workloads=workloads, stages=[1, 2], numerics=False)
    rows = real.run("run", "--json", expect=1).json
    assert [row["status"] for row in rows] == ["failed", "passed"] * 2
    seen = lines(real.folder / "seen")
    assert len(seen) == 4 and len({each["parent"] for each in seen}) == 1
    assert not any(each["marked"] for each in seen)
    for run in real.runs():
        log = (run / "log.txt").read_text()
        assert log.count(FORKED) == 2 and log.index("I am first") < log.index("I am second")
        assert "op name" in json.loads((run / "environment.json").read_text())["second"]["ds_report"]
    assert not real.processes()


def test_a_script_without_a_seed_draws_other_numbers_in_every_rank(real):
    draws = "[torch.rand(1).item(), numpy.random.rand(), random.random()]"
    real.write("draw.py", f"import numpy, random, torch\nprint({draws}, file=open('seen', 'a'), flush=True)")
    workloads = {"draw": {"script": "draw.py", "writes": ["seen"]}}
    real.matrix({"torch2.13": shipped_stack("torch2.13")}, workloads=workloads, ranks=2)
    real.run("run", expect=3)
    first, second = lines(real.folder / "seen")
    assert all(one != other for one, other in zip(first, second, strict=True))
    assert FORKED in (real.runs()[0] / "log.txt").read_text()


@pytest.mark.full
@pytest.mark.parametrize("stack", ["torch2.13", "ipex2.8", "torch2.3"])
def test_a_forked_row_has_the_counts_of_a_fresh_one(real, stack):
    found = []
    for env in ({}, {"PYTHONPATH": str(real.folder / "nothing")}):
        real.matrix({stack: shipped_stack(stack)}, stages=[2, 3], env=env)
        rows = real.run("run", "--json").json
        names = ("breaks", "dynamo_breaks", "graphs", "recompiles", "skipped_frames", "settled", "weight_error")
        found.append(([[row[name] for name in names] for row in rows], real.csv("breaks.csv")))
        log = (real.runs()[-1] / "log.txt").read_text()
        assert (FORKED in log, "is not forked: PYTHONPATH is set" in log) == (not env, bool(env))
    assert found[0] == found[1]


def test_a_killed_server_is_an_error_and_the_next_row_gets_another(real):
    stall = """
    if not pathlib.Path("parent").exists():
        pathlib.Path("parent.tmp").write_text(str(os.getppid()))
        os.rename("parent.tmp", "parent")
        time.sleep(900)
    """
    plant(real, module(batch=stall), writes=["."], stages=[1, 2], numerics=False)
    running = real.start("run", "--json")
    wait_for((real.folder / "parent").exists)
    psutil.Process(int((real.folder / "parent").read_text())).kill()
    first, second = finish(running, 3).json
    assert (first["status"], second["status"]) == ("error", "passed") and "SIGKILL" in first["error"]
    assert not real.processes()


@pytest.mark.full
def test_inductors_header_is_preprocessed_only_until_kernels_are_built(real, tmp_path):
    told = "sys.addaudithook(lambda event, args: "
    told += "event == 'subprocess.Popen' and '-E' in args[1] and print('CPP', 'RAN'))"
    kernels = str(tmp_path / "kernels")
    keys = {"backend": "inductor", "env": {"TORCHINDUCTOR_CACHE_DIR": kernels}, "writes": [kernels], "numerics": False}
    plant(real, module(top=told, forward="x = x.sin() + 1"), **keys)
    for _ in range(2):
        assert real.run("run", "--json").json[0]["graphs"] == 1
    assert ["CPP RAN" in (run / "log.txt").read_text() for run in real.runs()] == [True, False]


@pytest.mark.full
def test_the_probe_keeps_the_bytecode_of_what_it_imports_inside_the_sandbox(real):
    cached = ROOT / "probe/checks/__pycache__"
    for file in cached.glob("leak.*.pyc"):
        file.unlink()
    plant(real, module(), numerics=False)
    real.run("run")
    assert list(cached.glob("leak.*.pyc"))
