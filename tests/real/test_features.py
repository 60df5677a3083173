"""The features suite on real stacks: with faults planted in DeepSpeed, and on the releases that have their own."""

import os
import subprocess

import pytest

from tests.support.features import only
from tests.support.workspace import shipped_stack
from zeromatrix.base.log import Log
from zeromatrix.environment import cache
from zeromatrix.environment.recipe import find_site, make_recipe

pytestmark = pytest.mark.real
PLANT = """
import ctypes, time, deepspeed
step = deepspeed.DeepSpeedEngine.step
def planted(engine):
    tied, groups = engine.module.first.weight is engine.module.last.weight, engine.optimizer.param_groups
    {}
    step(engine)
deepspeed.DeepSpeedEngine.step = planted
"""


def run_suite(real, features, planted=None, expect=1, **keys):
    if planted:
        real.write("planted/sitecustomize.py", PLANT.format("\n    ".join(planted)))
        keys["env"] = {"PYTHONPATH": str(real.folder / "planted")}
    real.matrix({"one": shipped_stack("torch2.13")}, features=features, **keys)
    real.run("run", "cpu-features", expect=expect)
    return {row["case"]: row for row in real.csv("features.csv")}


def run_script(real, pattern, **variables):
    (script,) = real.results.glob(f"causes/*/{pattern}.py")
    task = real.project.tasks(real.project.select(["cpu-features"])[0])[0]
    recipe = make_recipe(task, find_site(task), real.project.contents(), Log(), reuse=True)
    with cache.provide(recipe, Log(), lambda _: None) as environment:
        variables = {"PATH": os.environ["PATH"], "OMP_NUM_THREADS": "1", **variables}
        return subprocess.run([environment.python, script], env=variables, capture_output=True, text=True, timeout=900)


def causes(cases):
    return {row["cause"] for row in cases.values()} - {""}


def test_a_wrong_figure_and_a_crash_come_out_small(real):
    cases = run_suite(
        real,
        {"only": only("stage=2 accumulation=3 clipping=on model=tied compile=deepcompile")},
        [
            "if tied and engine.gradient_accumulation_steps() > 1: groups[0]['lr'] = 0.04",
            "if tied and engine.gradient_clipping() and engine.zero_optimization_stage() == 2: ctypes.string_at(0)",
        ],
    )
    assert causes(cases) == {"accumulation=3 model=tied", "stage=2 clipping=on model=tied"}
    assert 0.15 < float(cases["stage=2 accumulation=3 model=tied"]["figure"]) < 0.25
    assert "SIGSEGV" in cases["stage=2 clipping=on model=tied"]["error"]
    assert {row["status"] for name, row in cases.items() if "deepcompile" in name} == {"unsupported"}
    assert any(row["status"] == "passed" for name, row in cases.items() if "accumulation=3 clipping=on" in name)
    shown = run_script(real, "accumulation-3__model-tied", PYTHONPATH=str(real.folder / "planted"))
    assert shown.returncode == 1
    assert "WRONG: the update of" in shown.stdout


def test_plain_torchs_own_failure_is_not_blamed_on_deepspeed(real):
    real.write(
        "planted/sitecustomize.py",
        """
        import multiprocessing, os, torch

        def refuse(*args):
            raise KeyError("planted")

        def end_the_helper(*args, step=torch.optim.Adam.step):
            return os._exit(1) if multiprocessing.parent_process() else step(*args)

        torch.nn.utils.clip_grad_norm_, torch.optim.Adam.step = refuse, end_the_helper
        """,
    )
    names = ["stage=1 clipping=on", "stage=1 optimizer=adam", "stage=1 model=tied"]
    cases = run_suite(real, {"cases": names}, expect=3, env={"PYTHONPATH": str(real.folder / "planted")})
    assert [cases[name]["status"] for name in names] == ["error", "passed", "passed"]
    assert cases[names[0]]["error"] == "in plain torch, KeyError: 'planted'"


@pytest.mark.full
def test_a_hang_and_one_rank_s_exception_lose_one_case_each(real):
    cases = run_suite(
        real,
        {"ranks": 2, "timeout": 20, "cases": ["stage=1 model=tied", "stage=1 groups=several", "stage=1 clipping=on"]},
        ["if tied: time.sleep(900)", "if len(groups) > 1 and engine.global_rank == 1: raise KeyError('planted')"],
    )
    assert cases["stage=1 model=tied"]["error"].startswith("timed out after 20 s")
    assert cases["stage=1 groups=several"]["error"] == "KeyError: 'planted'"
    assert cases["stage=1 clipping=on"]["status"] == "passed"
    # Without the plant, the script finds nothing wrong.
    shown = run_script(real, "stage-1__model-tied")
    assert shown.returncode == 0
    assert "RIGHT: " in shown.stdout


# The cause, a release that has it, one that doesn't, and the ranks.
RELEASED = [
    ("stage=2 accumulation=3", "0.18.2", "0.17.5", 1),
    ("accumulation=3 driver=trainer", "0.18.3", "0.18.4", 1),
    ("accumulation=3 loss=bypass", "0.19.5", "0.19.6", 1),
    ("scheduler=warmuplr", "0.17.1", "0.17.2", 1),
    ("export=shards", "0.16.0", "0.16.1", 1),
    ("dtype=bf16 model=buffer", "0.19.1", "0.19.2", 1),
    ("stage=2 accumulation=3 offload=optimizer", "0.18.4", "0.19.2", 1),
    ("offload=optimizer model=unused", "0.19.6", "0.20.3", 1),
    ("stage=3 model=frozen checkpointing=nonreentrant", "0.19.2", "0.19.3", 1),
    ("stage=3 dtype=bf16 init=zero.Init model=adapters", "0.19.2", "0.19.3", 2),
    ("stage=0 dtype=bf16 optimizer=adamw", "0.20.3", "0.17.5", 1),
]


@pytest.mark.full
@pytest.mark.parametrize(("cause", "bad", "good", "ranks"), RELEASED)
def test_a_released_fault_is_found_on_its_release_alone(real, cause, bad, good, ranks):
    real.matrix(
        {f"ds{release}": ["torch==2.8.0", f"deepspeed=={release}"] for release in (bad, good)},
        python=">=3.10,<3.14",
        features={"ranks": ranks, "only": only(cause if "stage" in cause else f"stage=2 {cause}")},
    )
    real.run("run", "cpu-features", expect=1)
    found = {(row["stack"], row["cause"]) for row in real.csv("features.csv") if row["cause"]}
    assert found == {(f"ds{bad}", cause)}
    assert cause in real.run("compare", f"ds{good}", f"ds{bad}", expect=1).text


@pytest.mark.full
def test_bisect_follows_a_cause(real):
    real.matrix(
        {"one": ["torch==2.8.0", "deepspeed==0.18.2"]},
        python=">=3.10,<3.14",
        features={"only": only("stage=3 accumulation=3 driver=trainer")},
    )
    found = real.run("bisect", "cpu-features(one)", "deepspeed", "0.18.2", "0.18.3", "--json").json
    assert found["first_bad"] == "0.18.3"


TRAINER_S_WAY = """
    import sys, deepspeed, torch
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1))
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=sys.argv[1])[0]
    if "planted" in sys.argv:  # as in DeepSpeed 0.18.3
        backward = deepspeed.DeepSpeedEngine.backward
        deepspeed.DeepSpeedEngine.backward = lambda self, loss, **ignored: backward(self, loss)
    while True:
        x = torch.randn(4, 8)
        loss = engine(x).square().mean() + (model[0](x).square().mean() if "bypass" in sys.argv else 0)
        engine.backward(loss / 2, scale_wrt_gas=False)
        engine.step()
    """


def test_settings_sees_a_gradient_that_autograd_made_wrongly(real):
    real.write("train.py", TRAINER_S_WAY)
    real.write(
        "ds.json", '{"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2, "gradient_clipping": 0}'
    )
    workloads = {
        name: {"script": f"train.py {{ds_config}} {name}", "ds_config": "ds.json"} for name in ("bypass", "planted")
    }
    real.matrix(
        {"one": shipped_stack("torch2.13")}, workloads=workloads, steps=3, checks={"export": False, "resume": False}
    )
    real.run("run", expect=1)
    right, wrong = (real.row("checks.csv", workload=name, check="settings") for name in workloads)
    assert right["detail"].endswith(
        "(ZeRO-2, gradient accumulation, adamw, a loss term outside the model's output, stepped through trainer)"
    )
    assert right["status"] == "passed"
    assert float(right["figure"]) < float(right["limit"]) / 5
    assert (wrong["status"], real.row(workload="planted")["phase"]) == ("failed", "numerics")
    assert "a loss term outside" not in wrong["detail"] and "of one of its weights is off by" in wrong["detail"]
    assert real.row("checks.csv", workload="planted", check="gradients")["status"] == "passed"
