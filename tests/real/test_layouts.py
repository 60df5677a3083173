"""DeepSpeed's ways to split a model: correct runs pass far below the limits, and planted faults fail their check."""

from ctypes.util import find_library

import pytest

from tests.real.test_same_fine_tuning import OLD_TORCH
from tests.support.parity import axes_of, first_difference, statuses
from tests.support.scripts import (
    NO_SLOW_CHECKS,
    assert_far_below_the_limits,
    by_workload,
    checks,
    failed_checks,
    fine_tune,
    scripts,
    two_sides,
)

pytestmark = pytest.mark.real
full = pytest.mark.full
CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.5,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"reduce_bucket_size": 5000, "stage3_param_persistence_threshold": 100},
}
BF16, UNCLIPPED = {"bf16": {"enabled": True}}, {"gradient_clipping": 0}
PIPELINE, MPU = "--stages 2", "--tensor 2"
FAULTS = {"unreduced": "gradients", "scaled": "gradients", "drift": "replicas", "unsaved": "resume"}


def split(words, stage, config=(), **keys):
    return {"script": f"split.py {{ds_config}} {words}", "ds_config": CONFIG | dict(config), "stages": [stage], **keys}


def sequences(words="", stage=2, **keys):
    config = CONFIG | {"train_micro_batch_size_per_gpu": 1, "sequence_parallel_size": 2}
    return {"script": f"sequences.py {{ds_config}} {words}", "ds_config": config, "stages": [stage], **keys}


def autotp(stage=1, **keys):
    workload = fine_tune(stages=[stage], **keys)
    return {**workload, "ds_config": {**workload["ds_config"], "tensor_parallel": {"autotp_size": 2}}}


def run(real, workloads, stack="torch2.13", expect=0):
    scripts(real, workloads, stack, stages=[0, 1, 2, 3], ranks=2)
    real.run("run", expect=expect)


def not_checked(real):
    return {row["workload"]: row["not_checked"] for row in real.csv() if row["status"] != "skipped"}


def assert_each_fails_its_check(real, expected):
    for workload, check in expected.items():
        assert check in failed_checks(real, workload=workload), workload


def test_a_pipeline_and_an_mpu_are_the_same_training_as_the_whole_model_on_one_rank(real):
    workloads = {"pipeline": split(PIPELINE, 1), "mpu": split(MPU, 2)}
    scripts(real, workloads, stages=[1, 2], ranks=2, parity=["ranks"])
    answer = real.run("parity", "--json").json
    assert [statuses(answer, name) for name in workloads] == [{"ranks": "passed"}] * 2
    other_axes = {"stage", "accumulation", "restart", "checkpointing", "kernels", "precision", "reload", "compile"}
    not_for_split_models = {"export", "targets", "attention"}
    assert {limit["check"] for limit in answer["not_checked"]} == {
        "later-steps",
        "device",
        *other_axes,
        *not_for_split_models,
    }
    assert_far_below_the_limits(real)


@full
def test_correct_runs_also_beside_another_kind_of_parallelism(real):
    workloads = {
        "pipeline-0": split(PIPELINE, 0, UNCLIPPED),
        "pipeline-and-data": split(PIPELINE, 1, BF16, ranks=4),
        "pipeline-and-mpu": split(f"{PIPELINE} {MPU}", 1, ranks=4),
        "mpu-and-data": split(MPU, 2, BF16, ranks=4),
        "mpu-3": split(MPU, 3, ranks=4),
    }
    run(real, workloads)
    assert not_checked(real) == dict.fromkeys(workloads, "export targets attention")
    assert_far_below_the_limits(real)
    first_losses = [float(step["loss"]) for step in real.csv("steps.csv") if step["step"] == "1"]
    assert len(first_losses) == 5 and all(4 < loss < 7 for loss in first_losses)
    answer = real.run("parity", "--json", "--only=ranks", "--only=accumulation").json
    for name in workloads:
        assert statuses(answer, name) == {"accumulation": "passed", "ranks": "passed"}, name


@full
def test_planted_faults_under_a_pipeline_and_an_mpu(real):
    workloads, expected = {"untied": split(f"{PIPELINE} --fault untied", 0, UNCLIPPED)}, {"untied": "gradients"}
    for layout, words in (("pipeline", PIPELINE), ("mpu", MPU)):
        for fault, check in FAULTS.items():
            ranks = 4 if fault == "unreduced" else 2
            workloads[f"{layout}-{fault}"] = split(f"{words} --fault {fault}", 0, UNCLIPPED, ranks=ranks)
            expected[f"{layout}-{fault}"] = check
    run(real, workloads, expect=1)
    assert_each_fails_its_check(real, expected)
    assert "replicas" in failed_checks(real, workload="untied")
    assert "tied_modules.tokens.weight" in checks(real, workload="pipeline-drift")["replicas"]["detail"]
    assert failed_checks(real, workload="mpu-unsaved") == {"resume"}


@full
def test_weights_that_do_not_say_how_they_are_split_never_pass_unseen(real):
    unmarked, no_dimension = split(f"{MPU} --marks none", 1), split(f"{MPU} --marks tensor_model_parallel", 1)
    run(real, {"unmarked": unmarked, "no-dimension": no_dimension}, expect=3)
    assert "no weight says that it is split" in real.row(workload="unmarked")["error"]
    assert real.row(workload="no-dimension")["status"] == "passed"
    answer = real.run("parity", "--json", "--only=ranks", "--workload=no-dimension", expect=3).json
    assert "set its `partition_dim`" in axes_of(answer)["ranks"]["detail"]


@full
def test_the_release_whose_pipeline_divides_its_first_stage_twice(real):
    sides = {
        name: ["torch==2.8.0", f"deepspeed=={version}"] for name, version in (("good", "0.19.3"), ("bad", "0.19.2"))
    }
    two_sides(real, {"it": split(PIPELINE, 0, UNCLIPPED)}, sides, stages=[0], ranks=2, checks=NO_SLOW_CHECKS)
    assert by_workload(real.run("upgrade", "good", "bad", "--json", expect=1).json)["it"][:2] == ("no-go", "gradient")
    answer = real.run("parity", "bad", "--json", expect=1).json
    assert statuses(answer) == {"accumulation": "failed", "ranks": "failed"}
    assert first_difference(answer, "ranks")[0] == "gradient"
    assert statuses(real.run("parity", "good", "--json").json) == {"accumulation": "passed", "ranks": "passed"}


@full
def test_the_release_whose_pipeline_does_not_average_its_micro_batches(real):
    scripts(real, {"it": split(PIPELINE, 0, UNCLIPPED)}, "torch2.8", stages=[0], ranks=2)
    real.run("run", expect=1)
    assert failed_checks(real) == {"settings"} and "as a pipeline" in real.row()["error"]


@full
@pytest.mark.parametrize("stack", ["new", "old"])
def test_autotp_and_ulysses_get_every_check(real, stack):
    workloads = {"autotp": autotp(), "ulysses": sequences(), "ulysses-3": sequences(stage=3)}
    if stack == "new":
        workloads |= {"autotp-and-data": autotp(2, ranks=4), "ulysses-and-data": sequences(ranks=4)}
    run(real, workloads, stack)
    with_whole_embeddings = {"autotp": "attention"} if stack == "old" else {}
    assert not_checked(real) == dict.fromkeys(workloads, "targets attention") | with_whole_embeddings
    assert_far_below_the_limits(real)
    assert statuses(real.run("parity", "--json", "--only=ranks", "--workload=autotp").json) == {"ranks": "passed"}


@full
def test_a_fused_layer_that_autotp_splits_in_two_stretches(real):
    layers = [
        {"patterns": [r".*gate_up_proj\.weight$"], "partition_type": "column", "shape": [2, -1], "partition_dim": 0},
        {"patterns": [r".*down_proj\.weight$"], "partition_type": "row"},
    ]
    workload = autotp()
    workload["script"] += " --model phi3"
    workload["ds_config"]["tensor_parallel"]["partition_config"] = {"use_default_specs": False, "layer_specs": layers}
    scripts(real, {"it": workload}, "new", stages=[1], ranks=2)
    assert statuses(real.run("parity", "--json", "--only=ranks").json) == {"ranks": "passed"}


@full
def test_planted_faults_under_autotp_and_ulysses(real):
    at_fault = "arguments.process_index == 1"
    plants = {
        "unreduced": "import deepspeed; deepspeed.DeepSpeedEngine.allreduce_gradients = lambda *_, **__: None",
        "scaled": f"{at_fault} and model.model.layers[0].mlp.down_proj.weight.register_post_accumulate_grad_hook("
        "lambda weight: setattr(weight, 'grad', weight.grad * 1.1))",
        "drift": f"{at_fault} and model.model.norm.weight.register_hook(lambda gradient: -gradient)",
        "unsaved": f"{at_fault} and model._register_state_dict_hook(lambda _, state, *__: "
        "state.update({name: 0 * each for name, each in state.items() if 'down_proj' in name}))",
    }
    workloads = {f"ulysses-{fault}": sequences(f"--fault {fault}", 0) for fault in FAULTS}
    for fault, code in plants.items():
        workloads[f"autotp-{fault}"] = autotp(0, env={"PLANT": code}, ranks=4 if fault == "unreduced" else 2)
    run(real, workloads, "new", expect=1)
    assert_each_fails_its_check(real, {name: FAULTS[name.partition("-")[2]] for name in workloads})


@full
def test_the_release_whose_ulysses_has_only_one_epoch(real):
    common = ["torch==2.8.0", "accelerate==1.9.0", "transformers==4.53.3"]
    sides = {"good": [*common, OLD_TORCH[1]], "bad": [*common, "deepspeed==0.17.4"]}
    two_sides(real, {"it": sequences("--samples 8")}, sides, stages=[2], ranks=2, steps=6)
    assert by_workload(real.run("upgrade", "good", "bad", "--json", expect=1).json) == {"it": ("no-go", "length", "")}
    answer = real.run("parity", "good", "--json", "--only=stage", "--only=ranks", expect=3).json
    assert (axes_of(answer)["stage"]["status"], axes_of(answer)["ranks"]["cause"]) == ("passed", "not started")

    script = real.folder / "sequences.py"
    script.write_text(script.read_text() + "engine.save_checkpoint('saved')\n")
    real.run("run", "cpu-zero2(good)", expect=1)
    assert "get_model_parallel_rank" in real.row(stack="good")["error"]


@full
@pytest.mark.skipif(not find_library("aio"), reason="libaio is not installed")
def test_nvme_offload(real):
    """DeepSpeed 0.20.3 copies its swap files back on a resume, and then overwrites Adam's state in them with zeros."""
    swap = {"device": "nvme", "nvme_path": "swap", "pin_memory": False}

    def swapped(plant="", more=(), **zero):
        zero = {**CONFIG["zero_optimization"], "offload_optimizer": swap, "sub_group_size": 400_000, **zero}
        config = CONFIG | {"zero_force_ds_cpu_optimizer": False, "zero_optimization": zero, **dict(more)}
        return {"script": "swapped.py {ds_config}", "ds_config": config, "stages": [3], "env": {"PLANT": plant}}

    stale = (
        "swapper = engine.optimizer.optimizer_swapper; write = swapper._swap_out_optimizer_state\n"
        "swapper._swap_out_optimizer_state = lambda info: engine.global_steps or write(info)"
    )
    workloads = {
        "optimizer": swapped(),
        "weights": swapped(more=BF16, offload_param={**swap, "max_in_cpu": 0, "buffer_size": 2_000_000}),
        "not-written": swapped(stale),
        "scaled": swapped("engine.optimizer.unscale_and_clip_grads = lambda *_: None", {"gradient_clipping": 0.01}),
    }
    run(real, workloads, expect=1)
    for name in ("optimizer", "weights"):
        assert failed_checks(real, workload=name) == {"resume"} and not real.row(workload=name)["not_checked"]
        assert "exp_avg" in checks(real, workload=name)["resume"]["detail"]
        assert all(
            float(each["figure"]) * 5 <= float(each["limit"])
            for each in checks(real, workload=name).values()
            if each["status"] == "passed"
        )
    assert "gradients" in failed_checks(real, workload="scaled")
    assert "update" in failed_checks(real, workload="not-written")
    assert not (real.folder / "swap").exists()
