"""Script workloads for real cells."""

import json
import shlex
import shutil

import yaml

from tests.support.workspace import ROOT, shipped_stack

CONFIG = {
    "train_micro_batch_size_per_gpu": 8,
    "gradient_accumulation_steps": 3,
    "gradient_clipping": 0.0,
    "bf16": {"enabled": True},
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"reduce_bucket_size": 5000, "stage3_param_persistence_threshold": 100},
}
AUTO = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
TRAINER_CONFIG = {**dict.fromkeys(AUTO, "auto"), "bf16": {"enabled": "auto"}, "zero_allow_untested_optimizer": True}
TRAINER = (
    "trainer.py --deepspeed {ds_config} --output_dir real --bf16 --per_device_train_batch_size 2 --learning_rate 2e-3 "
    "--gradient_accumulation_steps 4 --warmup_steps 2 --max_grad_norm 0.4 --weight_decay 0.05"
)
HUGGING_FACE = ["accelerate==1.16.0", "peft==0.22.0"]
STACKS = {
    "torch2.13": shipped_stack("torch2.13")["install"],
    "new": ["torch==2.13.0", "deepspeed==0.20.3", "transformers==5.27.1", *HUGGING_FACE],
    "old": ["torch==2.8.0", "deepspeed==0.17.5", "transformers==4.57.1", *HUGGING_FACE],
    "torch2.8": ["torch==2.8.0", "deepspeed==0.17.5"],
    "torch2.3": shipped_stack("torch2.3")["install"],
}


def loop(*words, config=(), zero=(), **keys):
    """A workload of tests/scripts/loop.py. Its `ds_config` is the config itself, until `scripts` writes it."""
    merged = {**CONFIG, **dict(config), "zero_optimization": {**CONFIG["zero_optimization"], **dict(zero)}}
    return {"script": f"loop.py {{ds_config}} {shlex.join(words)}", "ds_config": merged, **keys}


def trainer(more="", **keys):
    return {"script": f"{TRAINER} {more}", "ds_config": TRAINER_CONFIG, **keys}


def scripts(work, workloads, stack="torch2.13", **top):
    shutil.copytree(ROOT / "tests/scripts", work.folder, dirs_exist_ok=True)
    written = {}
    for name, workload in workloads.items():
        if "ds_config" in workload:
            work.write(f"{name}.json", json.dumps(workload["ds_config"]))
            workload = {**workload, "ds_config": f"{name}.json"}
        written[name] = workload
    python = shipped_stack("torch2.3" if stack == "torch2.3" else "torch2.13")["python"]
    work.matrix({stack: {"python": python, "install": STACKS[stack]}}, workloads=written, **{"steps": 4, **top})


def checks(work, **key):
    rows = [row for row in work.csv("checks.csv") if all(row[name] == str(value) for name, value in key.items())]
    assert len({row["check"] for row in rows}) == len(rows) > 0
    return {row["check"]: row for row in rows}


def failed_checks(work, **key):
    return {name for name, row in checks(work, **key).items() if row["status"] in ("failed", "error")}


def assert_far_below_the_limits(work):
    passed = [row for row in work.csv("checks.csv") if row["status"] == "passed"]
    assert passed and [row for row in passed if float(row["figure"]) * 5 > float(row["limit"])] == []


FINE_TUNE = (
    "fine_tune.py --deepspeed {ds_config} --output_dir {output} --max_steps 100 --learning_rate 3e-4 --warmup_steps 3 "
    "--weight_decay 0.1 --per_device_train_batch_size 2 --gradient_accumulation_steps 4 --report_to none"
)
# What a comparison doesn't need; `resume` also turns the restart off.
NO_SLOW_CHECKS = dict.fromkeys(["settings", "export", "resume"], False)


def fine_tune(more="", **keys):
    zero = {"reduce_bucket_size": 100_000, "stage3_param_persistence_threshold": 100}
    return {"script": f"{FINE_TUNE} {more}", "ds_config": {**TRAINER_CONFIG, "zero_optimization": zero}, **keys}


def two_sides(work, workloads, stacks, **top):
    """As `scripts`, but with these stacks."""
    scripts(work, workloads, **top)
    document = yaml.safe_load((work.folder / "matrix.yaml").read_text())
    del document["accelerators"]
    work.matrix(stacks, python=shipped_stack("torch2.13")["python"], **document)


def by_workload(answer):
    """The level, kind and name of each workload's finding that decides; `go` where none does."""
    found = {row["new"]["workload"]: ("go",) for row in answer["rows"]}
    deciding = [each for each in answer["findings"] if each["level"] in ("no-go", "could-not-tell")]
    deciding.sort(key=lambda each: each["level"] != "no-go")
    for each in reversed(deciding):
        difference = each.get("first_difference")
        found[each["workload"]] = (each["level"], *((difference["kind"], difference["name"]) if difference else ()))
    return found
