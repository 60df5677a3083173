"""DDP and FSDP2, with and without DeepSpeed installed."""

import re

import pytest

from tests.support.parity import axes_of, first_difference, statuses
from tests.support.scripts import (
    CONFIG,
    FINE_TUNE,
    STACKS,
    assert_far_below_the_limits,
    by_workload,
    checks,
    failed_checks,
    fine_tune,
    loop,
    scripts,
    two_sides,
)
from tests.support.workspace import ROOT

pytestmark = pytest.mark.real
full = pytest.mark.full
ENGINES = ["ddp", "fsdp2"]
SPLIT = "--micro_batch {micro_batch} --accumulation {accumulation}"


def torch_loop(words="", engine="{stage}", **keys):
    return {"script": f"torch_loop.py {engine} {words}", **keys}


def run(real, workloads, stack="torch2.13", expect=0, stages=ENGINES):
    scripts(real, workloads, stack, stages=stages, ranks=2)
    real.run("run", expect=expect)
    return {(row["stage"], row["workload"]): row for row in real.csv() if row["status"] != "skipped"}


def test_a_loop_that_clips_and_scales_passes_and_a_wrongly_scaled_shard_fails(real):
    rows = run(real, {"fp16": torch_loop("--dtype float16", steps=8), "scaled": torch_loop("--fault scaled")}, expect=1)
    assert {stage: rows[stage, "fp16"]["not_checked"] for stage in ENGINES} == {"ddp": "", "fsdp2": "replicas"}
    assert {(rows[stage, "fp16"]["dtype"], rows[stage, "fp16"]["deepspeed"]) for stage in ENGINES} == {("fp16", "")}
    steps = [step for step in real.csv("steps.csv") if (step["stage"], step["workload"]) == ("ddp", "fp16")]
    assert float(steps[0]["update_norm"]) == 0 and 4 < float(steps[0]["loss"]) < 6  # it overflowed
    assert float(steps[-1]["used_norm"]) <= 0.501 < float(steps[-1]["grad_norm"]) < 50
    for stage in ENGINES:
        assert "blocks.1.1.weight" in checks(real, stage=stage, workload="scaled")["gradients"]["detail"]
    assert_far_below_the_limits(real)


def test_a_module_is_the_same_training_under_zero_and_fsdp2(real):
    schedule = {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 3, "total_num_steps": 40}}
    optimizer = {"type": "Adam", "params": {"lr": 1e-3, "weight_decay": 0.1, "torch_adam": True}}
    config = {**CONFIG, "gradient_clipping": 0.1, "optimizer": optimizer, "scheduler": schedule}
    run(real, {"mlp": {"ds_config": config, "backend": "none"}}, stages=[3, "fsdp2"])
    assert real.run("compare", "cpu-zero3(torch2.13)", "cpu-fsdp2(torch2.13)", "--json").json["verdict"] == "go"


@full
def test_correct_loops_stay_far_below_the_limits(real):
    workloads = {
        "bf16": torch_loop("--dtype bfloat16"),
        "fused": torch_loop("--dtype float16 --fused", stages=["ddp"]),
        "two-optimizers": torch_loop("--optimizers 2"),
        "hybrid": torch_loop(engine="hsdp", ranks=4, stages=["fsdp2"]),
        **{how: torch_loop(f"--compile {how}") for how in ("wrapper", "in-place", "function", "step")},
        "mlp": {},
        "transformer": {"dtype": "fp16"},
    }
    rows = run(real, workloads)
    assert len(rows) == 18 and rows["fsdp2", "hybrid"]["not_checked"] == ""
    assert all(row["status"] == "passed" for row in real.csv("checks.csv") if row["check"] in ("gradients", "update"))
    assert all(int(rows[stage, name]["graphs"]) > 0 for stage in ENGINES for name in ("function", "mlp"))
    assert not [line for line in real.csv("breaks.csv") if line["file"].startswith(("scripts/", "engines/", "audit/"))]
    assert_far_below_the_limits(real)


@full
def test_each_planted_fault_fails_its_check(real):
    expected = {"unreduced": "gradients", "unsaved": "resume", "drift": "replicas", "zeroed": "gradients"}
    workloads = {fault: torch_loop(f"--fault {fault}") for fault in ("unreduced", "unsaved", "zeroed")}
    workloads["drift"] = torch_loop("--fault drift", stages=["ddp"])
    workloads["drift-hybrid"] = torch_loop("--fault drift", "hsdp", stages=["fsdp2"])
    workloads["unreduced"]["checks"] = {"export": False, "resume": False}
    for stage, name in run(real, workloads, expect=1):
        assert expected[name.partition("-")[0]] in failed_checks(real, stage=stage, workload=name), (stage, name)
    assert "export" in failed_checks(real, stage="fsdp2", workload="unsaved")


@full
def test_parity_of_a_loop(real):
    restarted = torch_loop(f"{SPLIT} --save {{output}}", restart="--resume", stages=["ddp"], steps=6)
    workloads = {"restarted": restarted, "sharded": torch_loop(SPLIT, stages=["fsdp2"])}
    workloads["fixed"] = torch_loop(engine="fsdp2", stages=["fsdp2"], parity=["stage", "compile", "ranks"])
    scripts(real, workloads, stages=ENGINES, ranks=2)
    answer = real.run("parity", "--json").json
    assert statuses(answer, "restarted") == dict.fromkeys(["accumulation", "ranks", "restart", "reload"], "passed")
    assert "when resumed on one rank" in axes_of(answer, "restarted")["restart"]["detail"]
    assert statuses(answer, "sharded") == dict.fromkeys(["stage", "accumulation", "ranks"], "passed")
    assert "with whole weights on every rank" in axes_of(answer, "fixed")["stage"]["detail"]


@full
def test_a_command_finds_its_engine_and_a_script_without_a_wrapper_gets_one_rank(real):
    scripts(real, {})
    (real.folder / "matrix.yaml").unlink()
    real.write("torch.txt", "torch==2.13.0\n")
    answer = real.run("upgrade", "torch.txt", "torch.txt", "--json", "--", "torch_loop.py", "none").json
    assert [(row["new"]["stage"], row["new"]["ranks"]) for row in answer["rows"]] == [("ddp", 1)]


@full
def test_a_script_in_a_cell_of_another_engine_says_which_cell_fits(real):
    workloads = {"deepspeed": {**loop(), "stages": ["ddp"]}, "sharded": torch_loop(engine="fsdp2", stages=["ddp"])}
    rows = run(real, workloads, expect=3)
    assert "starts DeepSpeed itself" in rows["ddp", "deepspeed"]["error"]
    assert "engine is FSDP2, and DDP was asked for" in rows["ddp", "sharded"]["error"]


@full
def test_a_layout_that_is_unknown_is_never_passed(real):
    workloads = {"own": torch_loop(engine="uneven"), "tensor": torch_loop(engine="tensor")}
    rows = run(real, workloads, expect=3, stages=["ddp"])
    assert "splits over its ranks itself" in rows["ddp", "own"]["error"]
    assert "torch's tensor parallelism" in rows["ddp", "tensor"]["error"]


@full
@pytest.mark.parametrize(("stack", "precision"), [("new", ""), ("new", "--bf16"), ("old", "")])
def test_trainer_is_the_same_training_at_zero_3_and_under_both_engines(real, stack, precision):
    run(real, {"it": fine_tune(precision)}, stack, stages=[3, *ENGINES])
    assert_far_below_the_limits(real)
    for engine in ENGINES:
        assert real.run("compare", f"cpu-zero3({stack})", f"cpu-{engine}({stack})", "--json").json["verdict"] == "go"


@full
def test_trainer_with_weights_in_16_bits_or_with_adapters(real):
    pure = fine_tune("--gradient_checkpointing", env={"PLANT": "model.bfloat16()"}, steps=8)
    run(real, {"pure": pure, "lora": fine_tune("--lora --dropout 0.1 --bf16")}, "new")
    assert_far_below_the_limits(real)


@full
def test_trainer_resumes_on_one_rank_and_a_fault_there_fails_restart(real):
    forgetful = (
        "arguments.world_size > 1 or setattr(transformers.Trainer, '_load_optimizer_and_scheduler', lambda *_: None)"
    )
    workloads = {"right": fine_tune(), "wrong": fine_tune(env={"PLANT": forgetful}, stages=["ddp"])}
    scripts(real, workloads, "new", stages=[2, 3, *ENGINES], ranks=2, checks={"settings": False, "export": False})
    answer = real.run("parity", "--json", "--only=restart", expect=1).json
    right = {each["stage"]: each for each in answer["axes"] if each["workload"] == "right"}
    assert all(each["status"] == "passed" and "resumed on one rank" in each["detail"] for each in right.values())
    assert "the first one's step counter and weight_decay" in right[3]["detail"] and len(right) == 4
    assert "on one rank instead of 2" in axes_of(answer, "wrong")["restart"]["detail"]


@full
def test_a_config_that_loads_universal_checkpoints_meets_the_fault_of_zero_3(real):
    workload = fine_tune()
    workload["ds_config"] |= {"checkpoint": {"load_universal": True}}
    scripts(real, {"it": workload}, "new", stages=[2, 3], ranks=1, checks={"settings": False, "export": False})
    axes = real.run("parity", "--json", "--only=restart", expect=1).json["axes"]
    assert [each["status"] for each in axes] == ["passed", "failed"]
    assert axes[1]["first_difference"]["name"] == "weight_decay"


@full
def test_the_mean_over_ranks_is_found_without_deepspeed(real):
    common = ["torch==2.8.0", "accelerate==1.9.0"]
    sides = {"good": [*common, "transformers==4.54.1"], "bad": [*common, "transformers==4.53.3"]}
    two_sides(
        real, {"it": {"script": FINE_TUNE.replace("--deepspeed {ds_config}", "")}}, sides, stages=["ddp"], ranks=2
    )
    level, kind, _ = by_workload(real.run("upgrade", "good", "bad", "--json", expect=1).json)["it"]
    assert level == "no-go" and kind in ("loss", "gradient")
    assert statuses(real.run("parity", "good", "--json", "--only=ranks").json) == {"ranks": "passed"}
    assert first_difference(real.run("parity", "bad", "--json", "--only=ranks", expect=1).json, "ranks")[0] == kind


@full
def test_an_accelerate_loop_under_both_engines(real):
    source = (ROOT / "tests/scripts/accelerated.py").read_text().partition("accelerator.save_state")[0]
    real.write("no_saving.py", re.sub(r".*(wandb|board|repository|huggingface_hub).*\n", "", source))
    rows = run(real, {"it": {"script": "no_saving.py", "dtype": "bf16"}}, "new")
    assert [(row["dtype"], row["not_checked"]) for row in rows.values()] == [("bf16", ""), ("bf16", "replicas")]
    assert_far_below_the_limits(real)


@full
def test_lightning_under_ddp(real):
    workload = {"script": "lit.py --strategy ddp --accumulation 2"}
    two_sides(real, {"it": workload}, {"lit": [*STACKS["torch2.13"], "lightning==2.6.6"]}, stages=["ddp"], ranks=2)
    answer = real.run("parity", "--json").json
    assert statuses(answer) == dict.fromkeys(["accumulation", "ranks", "restart", "reload"], "passed")
    assert {each["check"] for each in answer["not_checked"]}.isdisjoint(["gradients", "update", "replicas", "resume"])
