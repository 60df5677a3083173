"""Users' own scripts, unedited."""

import shutil

import pytest

from tests.support.index import Index
from tests.support.scripts import (
    STACKS,
    TRAINER_CONFIG,
    assert_far_below_the_limits,
    checks,
    failed_checks,
    loop,
    scripts,
    trainer,
)
from tests.support.workspace import ROOT

pytestmark = pytest.mark.real
full = pytest.mark.full


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_trainer_leaves_the_users_checkpoints_hub_and_tracker_alone(real):
    publishing = "--save_steps 1 --save_total_limit 1 --max_steps 3 --push_to_hub --hub_model_id a/b --report_to wandb"
    scripts(real, {"sft": trainer(publishing)}, "new", stages=[3])
    real.write("real/checkpoint-900/weights", "months of work")
    before = files(real.folder / "real")
    with Index() as hub:
        real.run("run", env={"HF_ENDPOINT": hub.root, "HF_TOKEN": "made-up", "WANDB_BASE_URL": hub.root})
    assert hub.requests == [] and files(real.folder / "real") == before
    row = real.row()
    assert [row[name] for name in ("kind", "dtype", "backend", "breaks", "optimizer_steps")] == [
        "script",
        "bf16",
        "none",
        "",
        "3",
    ]
    assert "refusal of bf16 on a CPU was lifted" in row["note"] and row["not_checked"] == "replicas"
    assert [step["lr"] for step in real.csv("steps.csv")] == ["0 0", "0.001 0.001", "0.002 0.002"]
    assert_far_below_the_limits(real)


@full
def test_accelerate_on_two_ranks_leaves_them_alone_too(real):
    config = {**TRAINER_CONFIG, "csv_monitor": {"enabled": True, "output_path": "real/monitor"}}
    workload = {"script": "accelerated.py", "ds_config": config, "install": ["wandb", "tensorboard"], "ranks": 2}
    scripts(real, {"own": workload}, "new", steps=20)
    real.write("real/checkpoint/latest", "months of work")
    before = files(real.folder / "real")
    with Index() as hub:
        real.run("run", env={"HF_ENDPOINT": hub.root, "WANDB_API_KEY": "0" * 40, "WANDB_BASE_URL": hub.root})
    assert hub.requests == [] and files(real.folder / "real") == before and not (real.folder / "wandb").exists()
    assert [real.row()[name] for name in ("dtype", "optimizer_steps", "not_checked")] == ["fp32", "5", ""]
    assert_far_below_the_limits(real)


@pytest.mark.full
def test_an_accelerate_file_and_a_commented_config_steer_real_runs(real):
    engine_is = "assert (model.gradient_accumulation_steps(), model.gradient_clipping()) == (3, 0.5)"
    install = ["wandb", "tensorboard"]
    script = (ROOT / "tests/scripts/accelerated.py").read_text().replace("model(batch)", "model(batch.bfloat16())")
    real.write("accelerated.py", script.replace("for batch in data:", f"{engine_is}\nfor batch in data:"))
    section = "{zero_stage: 3, gradient_accumulation_steps: 3, gradient_clipping: 0.5}"
    real.write("accelerate.yaml", f"distributed_type: DEEPSPEED\nmixed_precision: bf16\ndeepspeed_config: {section}")
    real.write(
        "ds.json",
        '{"gradient_accumulation_steps": 2.0, // why\n"zero_optimization": {"offload_param": {"device": "auto"},},}',
    )
    workloads = {
        "own": {"script": "accelerated.py", "install": install, "ds_config": "accelerate.yaml"},
        "mlp": {"ds_config": "ds.json"},
    }
    real.matrix({"new": {"python": ">=3.10,<3.14", "install": STACKS["new"]}}, workloads=workloads, steps=4)
    real.run("run")
    assert [(row["status"], row["dtype"]) for row in real.csv()] == [("passed", "bf16")] * 2


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=full)])
def test_a_row_is_repeated_by_hand(real, ranks):
    scripts(real, {"own": loop()}, ranks=ranks)
    assert "zeromatrix: gradients passed" in real.run("shell", "cpu-zero2", "--repeat").out
    assert real.runs() == []


ENDINGS = {
    "no-engine": ({"script": "-m package.idle"}, "error", "ended without starting a DeepSpeed engine"),
    "no-step": (loop("--plant", "raise SystemExit"), "error", "ended before its first optimizer step"),
    "dropped": (loop("--optimizer", "AdamW(gone=1)"), "failed", "unexpected keyword argument 'gone' (at loop.py:"),
    "refused": (loop("--gone"), "failed", "refused its arguments: unrecognized arguments: --gone"),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_each_ending_says_how_to_mend_it(real, name):
    workload, status, words = ENDINGS[name]
    real.write("package/idle.py", "")
    scripts(real, {name: workload})
    real.run("run", expect=1 if status == "failed" else 3)
    assert real.row()["status"] == status and words in real.row()["error"]


def test_the_probe_compiles_where_the_workload_asks_and_the_audit_changes_no_count(real):
    plant = (
        "import helper\nmodel.head.forward = helper.noisy(model.head.forward)\n"
        "frozen = deepspeed.initialize(model=Model(), config={'train_batch_size': 1})[0]\n"
        "engine.save_checkpoint('real')"
    )
    real.write(
        "helper.py",
        "def noisy(forward):\n    def inner(x):\n        print('a')\n        return forward(x)\n    return inner",
    )
    off = dict.fromkeys(("gradients", "update", "replicas", "leak", "export", "resume", "settings"), False)
    scripts(
        real,
        {"on": loop("--plant", plant, backend="eager"), "off": loop("--plant", plant, backend="eager", checks=off)},
    )
    real.run("run")
    on, off = ([row[name] for name in ("breaks", "dynamo_breaks", "graphs", "recompiles")] for row in real.csv())
    assert on == off and not (real.folder / "real").exists()
    assert real.row("breaks.csv", workload="on", owner="user", kind="break")["file"] == "helper.py"
    real.write("helper.py", "")
    assert "out of date: helper.py" in real.run("report", expect=3).out


@full
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("stack", ["old", "new"])
def test_trainer_passes_on_both_sides_of_a_real_upgrade(real, stack, ranks):
    scripts(real, {"sft": trainer()}, stack, stages=[2, 3], ranks=ranks)
    real.run("run")
    assert {row["not_checked"] for row in real.csv()} == {"replicas" if ranks == 1 else ""}
    assert ("rounds the model's fp32 buffers to bfloat16: model.rotary_emb" in real.row(stage=2)["note"]) == (
        stack == "old"
    )
    assert_far_below_the_limits(real)


@full
@pytest.mark.parametrize("stack", ["old", "new"])
def test_lora_under_checkpointing_at_zero_3(real, stack):
    scripts(real, {"sft": trainer("--lora")}, stack, stages=[3])
    real.run("run", expect=int(stack == "old"))
    assert ("CheckpointError" in real.row()["error"]) == (stack == "old")


@full
def test_the_release_that_loses_the_accumulation(real):
    scripts(real, {"sft": trainer()}, "old", stages=[2, 3])
    real.run("run", "--with", "deepspeed==0.18.2", expect=1)
    wrong = {"stack": "old+deepspeed-0.18.2", "stage": 2}
    assert "gradients" in failed_checks(real, **wrong) and float(checks(real, **wrong)["gradients"]["figure"]) > 0.5
    assert real.row(stack=wrong["stack"], stage=3)["status"] == "passed"


@full
def test_the_hugging_face_example(real):
    shutil.copytree(
        ROOT / "examples/huggingface", real.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("results")
    )
    real.run("run")
    assert [(row["kind"], row["status"], row["not_checked"]) for row in real.csv()] == [
        ("script", "passed", "replicas")
    ] * 2


@pytest.mark.full
@pytest.mark.parametrize(("first_line", "is_in_time"), [("", True), ("import transformers", False)])
def test_its_first_lines_set_the_hubs_variables_though_deepspeed_imports_transformers(real, first_line, is_in_time):
    real.write(
        "early.py",
        f"""import os
{first_line}
os.environ.update(HF_HOME="/mine", HF_ENDPOINT="https://mirror.invalid", HF_HUB_OFFLINE="1")
import huggingface_hub as hub, transformers.utils.hub as of_transformers
seen = [hub.constants.HF_HUB_CACHE, hub.HfApi().endpoint, of_transformers.TRANSFORMERS_CACHE]
raise ValueError(seen == ["/mine/hub", "https://mirror.invalid", "/mine/hub"] and of_transformers.is_offline_mode())
""",
    )
    scripts(real, {"early": {"script": "early.py"}}, "old")
    (row,) = real.run("run", "--json", expect=1).json
    assert f"ValueError: {is_in_time}" in row["error"]
