"""Real stacks, and the answers that are known to be right."""

import json
import os
import re
import shutil
import subprocess

import pytest

from tests.support import machine
from tests.support.index import wheel
from tests.support.models import marked_lines, module, plant
from tests.support.workspace import shipped_stack
from zeromatrix.base.log import Log
from zeromatrix.environment import cache
from zeromatrix.environment.install import site_packages
from zeromatrix.environment.recipe import find_site, make_recipe
from zeromatrix.protocol.checks import CHECKS

pytestmark = pytest.mark.real
full = pytest.mark.full
STACKS = ["torch2.13", pytest.param("ipex2.8", marks=full), pytest.param("torch2.3", marks=full)]
# dynamo_breaks, graphs and settled at ZeRO-3, and breaks at ZeRO-2.
MLP = {
    "torch2.13": ("19", "7", "true", "0"),
    "ipex2.8": ("37", "15", "false", "5"),
    "torch2.3": ("39", "16", "true", "0"),
}
DEEP = 'def inner(x):\n    print("deep")  # here\n    return x * 2\n\ndef outer(x):\n    return inner(x + 1) + 1'
PLANTED = {
    "nothing": (module(), 0),
    "print": (module(forward='print("a")  # here'), 1),
    "two-prints": (module(forward='print("a")  # here\nx = x * 2\nprint("b")  # here'), 2),
    "graph-break": (module(forward="torch._dynamo.graph_break()  # here"), 1),
    "item": (module(forward="scale = x.sum().item()  # here"), 1),
    "branch": (module(forward="if x.sum() > -1000:  # here\n    x = x * 2"), 0),
    "loop": (module(forward='for _ in range(2):\n    print("a")  # here'), 0),
    "deep": (module(top=DEEP, forward="x = outer(x)"), 3),
}


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=full)])
@pytest.mark.parametrize("stack", STACKS)
def test_mlp(real, stack, backend):
    real.matrix({stack: shipped_stack(stack)}, stages=[2, 3], backend=backend)
    out = real.nox().out
    two, three = real.csv()
    assert (two["status"], two["dynamo_breaks"], two["graphs"], two["settled"]) == ("passed", "0", "1", "true")
    assert (three["dynamo_breaks"], three["graphs"], three["settled"], two["breaks"]) == MLP[stack]
    assert (three["status"], bool(three["ipex"]), three["device"]) == ("passed", stack == "ipex2.8", "cpu")
    assert ("never settles" in out) == (stack == "ipex2.8")
    assert out.count("| workload |") == 1
    assert max(float(row["weight_error"]) for row in (two, three)) < 0.01


@full
@pytest.mark.parametrize("stack", STACKS)
def test_a_second_run_side_by_side_installs_nothing_and_gives_the_same_breaks(real, stack):
    real.matrix({stack: shipped_stack(stack)}, stages=[2, 3], numerics=False)
    real.nox()
    first = (real.results / "breaks.csv").read_text()
    out = real.nox("-j", "2").out
    assert "installing" not in out and out.count("| workload |") == 1
    assert (real.results / "breaks.csv").read_text() == first
    assert len(real.runs()) == 4
    assert not [
        row
        for row in real.csv("breaks.csv")
        if "0x" in row["reason"] or "site-packages" in str(row) or "resume_in" in str(row)
    ]


def test_mlp_on_two_ranks(real):
    real.matrix({"torch2.13": shipped_stack("torch2.13")}, stages=[3], ranks=2)
    real.run("run")
    assert [real.row()[name] for name in ("status", "ranks", "dynamo_breaks", "graphs")] == ["passed", "2", "19", "7"]


def test_inductor_is_the_default_and_every_column_is_filled(real):
    real.matrix({"torch2.13": shipped_stack("torch2.13")}, backend=None)
    real.run("run")
    row = real.row()
    assert (row["status"], row["backend"], row["deepspeed"]) == ("passed", "inductor", "0.20.3")
    assert row["not_checked"] == "replicas" and len(real.csv("steps.csv")) == 8
    assert {name for name, value in row.items() if not value} == {
        "phase",
        "error",
        "ipex",
        "note",
        "trial",
        "compile_error",
    }
    report = (real.runs()[0] / "environment.json").read_text()
    assert all(words in report for words in ("cpu_adam", '"glibc": "2.', '"deepspeed": "0.20.3"'))


@pytest.mark.parametrize("stack", STACKS)
def test_planted_breaks_have_the_right_count_and_line(real, stack):
    for name, (text, _) in PLANTED.items():
        real.write(f"models/{name}.py", text)
    real.matrix(
        {stack: shipped_stack(stack)},
        workloads={name: {"module": f"models/{name}.py"} for name in PLANTED},
        checks={"export": False, "resume": False},
    )
    real.run("run")
    for name, (text, counter) in PLANTED.items():
        own = [
            row
            for row in real.csv("breaks.csv")
            if (row["workload"], row["owner"]) == (name, "user") and row["kind"] != "recompile"
        ]
        assert sorted({int(row["line"]) for row in own}) == marked_lines(text), name
        expected = (
            f"models/{name}.py",
            "inner" if name == "deep" else "forward",
            "skipped_frame" if name == "loop" else "break",
        )
        assert {(row["file"], row["function"], row["kind"]) for row in own} <= {expected}, name
        row = real.row(workload=name)
        assert int(row["dynamo_breaks"]) == counter, name
        assert int(row["breaks"]) == len(marked_lines(text)) + (5 if stack == "ipex2.8" else 0), name
        assert all("print" in row["reason"] for row in own if name in ("print", "loop", "deep")), own
    assert [real.row(workload=name)["graphs"] for name in ("nothing", "branch", "loop")] == ["1", "2", "0"]
    assert not list(real.folder.rglob("models/__pycache__"))


def test_a_break_in_a_library_has_dynamos_hint_and_id_and_the_users_line(real):
    calling = module(top="import chatty", forward="chatty.show()  # here")
    real.write("model.py", calling)
    file, data = wheel("chatty", "1.0", code="def show():\n    print('shown')")
    (real.folder / file).write_bytes(data)
    workloads = {"own": {"module": "model.py", "install": [f"./{file}"]}}
    real.matrix({"torch2.13": shipped_stack("torch2.13")}, workloads=workloads, checks=dict.fromkeys(CHECKS, False))
    real.run("run")
    (found,) = real.csv("breaks.csv")
    (line,) = marked_lines(calling)
    assert (found["library"], found["called_from"]) == ("chatty", f"model.py:{line}")
    assert found["hint"] and re.fullmatch(r"gb\d+", found["dynamo_id"], re.IGNORECASE)


@pytest.mark.parametrize("stack", STACKS)
def test_a_frame_given_up_at_the_recompile_limit_shows_as_skipped(real, stack):
    batch = "global tag\ntag += 'x'\ntorch._dynamo.config.cache_size_limit = 2"
    plant(real, module(top="tag = ''", forward="x = x * (tag == 'never') + x", batch=batch), stack, numerics=False)
    real.run("run")
    skipped = [row["reason"] for row in real.csv("breaks.csv") if row["kind"] == "skipped_frame"]
    assert any("limit" in reason for reason in skipped), skipped
    assert int(real.row()["recompiles"]) >= 2


@full
def test_breaks_are_the_union_over_ranks(real):
    text = module(forward='if RANK == 1:\n    print("only here")  # here')
    plant(real, text, ranks=2, numerics=False)
    real.run("run")
    assert (real.row()["breaks"], [int(real.row("breaks.csv", kind="break")["line"])]) == ("1", marked_lines(text))


@full
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("stack", "workload"), [("torch2.13", "mlp"), ("torch2.13", "transformer"), ("ipex2.8", "mlp")]
)
def test_right_stacks_pass_at_every_stage(real, stack, workload, ranks):
    real.matrix({stack: shipped_stack(stack)}, stages=[0, 1, 2, 3], ranks=ranks, backend="inductor")
    real.run("run", "--workload", workload)
    errors = [
        float(row["weight_error"]) for row in real.csv() if (row["workload"], row["status"]) == (workload, "passed")
    ]
    assert len(errors) == 4 and max(errors) < 0.02


def test_ipex_beside_the_wrong_torch_gives_its_real_cause(real):
    stack = shipped_stack("torch2.13")
    real.matrix(
        {"mixed": {**stack, "install": ["torch==2.13.0", "intel-extension-for-pytorch==2.8.0", "deepspeed==0.20.3"]}}
    )
    assert "IPEX 2.8.0 needs torch 2.8" in real.run("doctor", expect=1).out
    real.run("run", expect=1)
    assert real.row()["phase"] == "import" and "needs to work with PyTorch 2.8" in real.row()["error"]


def test_a_cpu_torch_on_an_xpu_machine_fails_for_running_on_cpu(real):
    machine.add_xpus(1)
    real.matrix({"torch2.13": shipped_stack("torch2.13")}, "xpu")
    real.run("run", "xpu-zero2", expect=1)
    assert real.row()["status"] == "failed" and "running on CPU instead of xpu" in real.row()["error"]


@full
def test_an_inheriting_stack_runs_on_the_hosts_torch_and_leaves_it_unchanged(real, tmp_path):
    host = tmp_path / "image"
    real.matrix({"torch2.13": shipped_stack("torch2.13")})
    real.run("run", "--install-only")
    project = real.project
    task = project.tasks(project.sessions[0])[0]
    site = find_site(task)
    with cache.provide(make_recipe(task, site, project.contents(), Log(), True), Log(), print) as built:
        subprocess.run([site.python.path, "-m", "venv", "--without-pip", host], check=True)
        left_out = shutil.ignore_patterns("deepspeed*", "__pycache__")
        shutil.copytree(
            site_packages(built.folder),
            site_packages(host),
            ignore=left_out,
            copy_function=os.symlink,
            dirs_exist_ok=True,
        )

    def state():
        return {path: path.lstat().st_mtime_ns for path in host.rglob("*")}

    before = state()
    on_host = {
        "PATH": f"{host / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "ZEROMATRIX_HOST_PYTHON": str(host / "bin/python"),
    }
    real.matrix({"image": {"inherit": ["torch==2.13.*"], "install": ["deepspeed==0.20.3"]}})
    real.run("run", env=on_host)
    assert (real.row()["status"], real.row()["graphs"]) == ("passed", "1")
    assert (
        str(site_packages(host) / "torch")
        in json.loads((real.runs()[0] / "environment.json").read_text())["mlp"]["ds_report"]
    )
    assert state() == before
    real.matrix({"image": {"inherit": ["torch==2.4.*"], "install": ["deepspeed==0.20.3"]}})
    assert "skipped: the host has torch 2.13" in real.run("run", env=on_host, expect=3).out


RAISING_BACKEND = """
import torch._dynamo
torch._dynamo.config.suppress_errors = True
@torch._dynamo.register_backend
def raising(graph, inputs):
    raise RuntimeError("no kernels today")
"""


@full
@pytest.mark.parametrize("stack", STACKS)
def test_a_model_that_is_not_compiled_says_so_though_zeros_hooks_are(real, stack):
    real.write("disabled.py", module().replace("    def forward", "    @torch.compiler.disable\n    def forward"))
    real.write("raising.py", module(top=RAISING_BACKEND))
    workloads = {
        "disabled": {"module": "disabled.py"},
        "raising": {"module": "raising.py", "backend": "raising", "stages": 2},
    }
    real.matrix({stack: shipped_stack(stack)}, stages=[2, 3], workloads=workloads, numerics=False, steps=2)
    out = real.run("run").out
    assert [(row["model_graphs"], row["settled"]) for row in real.csv()] == [("0", "")] * 3
    assert "raising: nothing was compiled: RuntimeError: no kernels today" in out and "never settles" not in out


def test_fewer_steps_than_the_accumulation_and_an_exception_in_the_probe(real):
    real.write("ds.json", '{"gradient_accumulation_steps": 3}')
    real.write("mine.py", module(top="import statistics\nstatistics.median = None"))
    workloads = {"mlp": {"ds_config": "ds.json", "steps": 2}, "mine": {"module": "mine.py"}}
    real.matrix({"torch2.13": shipped_stack("torch2.13")}, workloads=workloads, numerics=False)
    real.run("run", expect=3)
    short, broken = real.csv()
    assert [short[name] for name in ("status", "steps", "optimizer_steps", "settled")] == ["passed", "2", "4", "true"]
    assert broken["status"] == "error" and "zeromatrix itself failed" in broken["error"]


@full
def test_a_bare_sequential_that_dynamo_passes_over_says_so(real):
    plant(real, module(model="return torch.nn.Sequential(torch.nn.Linear(16, 16))"), "ipex2.8", numerics=False)
    assert "passed, nothing was compiled" in real.run("run").out


@full
def test_an_index_login_that_is_also_an_owners_name_hides_no_new_break(real, index):
    index.add("tiny", "1.0")
    stack = shipped_stack("torch2.13")
    stack["install"].append({"index": "own", "packages": "tiny"})
    settings = {"indexes": {"own": index.url.replace("://", "://user@")}, "numerics": False}
    real.matrix({"torch2.13": stack}, workloads={"mine": {"module": "mine.py"}}, **settings)

    def run_with_a_break_in(function):
        noisy = f"def {function}(x):\n    print('a')\n    return x * 2"
        real.write("mine.py", module(top=noisy, forward=f"x = {function}(x)"))
        real.run("run")

    run_with_a_break_in("old")
    real.run("accept")
    run_with_a_break_in("new")
    assert "1 break appeared in new (user)" in real.run("check", expect=1).text
    assert {line["owner"] for line in real.csv("breaks.csv")} == {"user"}
