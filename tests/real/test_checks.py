"""Each check fails for a fault of its kind that is planted in the real engine, and right training passes them all."""

import pytest

from tests.support.scripts import CONFIG, assert_far_below_the_limits, checks, failed_checks, loop, scripts

pytestmark = pytest.mark.real
full = pytest.mark.full
# Calls `change(result, *arguments)` after each call of a method.
AFTER = """
def after(owner, name, change):
    original = getattr(owner, name)
    def changed(*args, **kwargs):
        result = original(*args, **kwargs)
        change(result, *args)
        return result
    setattr(owner, name, changed)
Engine, Zero = type(engine), type(engine.optimizer)
"""
FP16 = {"bf16": {"enabled": False}, "fp16": {"enabled": True, "initial_scale_power": 20, "hysteresis": 1}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
ANY_OPTIMIZER = {"zero_force_ds_cpu_optimizer": False}


def planted(code, **options):
    # A fault planted in DeepSpeed's classes would reach the small model of `settings` too.
    return loop("--plant", AFTER + code, **{"checks": {"settings": False}, **options})


FAULTS = {
    "unclipped": (
        planted("engine.optimizer.clip_grad = 0.0", config={"gradient_clipping": 0.1}),
        "gradients",
        "at step 1 the optimizer got a gradient of norm",
    ),
    "sparse-rows-lost": (
        planted("after(Zero, 'unscale_and_clip_grads', lambda _, zero, grads, norm: grads[0][:48000].zero_())"),
        "gradients",
        "beyond rounding for words.weight (",
    ),
    "no-decay": (
        planted(
            "after(Zero, '_optimizer_step', lambda _, zero, group: "
            "zero.single_partition_of_fp32_groups[group].data.div_(1 - 2e-3 * 0.01))"
        ),
        "update",
        "at step 1 the update is not what the optimizer's settings give",
    ),
    "stale": (
        planted("old = model.head.weight.clone()\nafter(Engine, 'step', lambda *_: model.head.weight.data.copy_(old))"),
        "update",
        "don't match their fp32 master weights, for head.weight",
    ),
    "thawed": (
        planted("after(Zero, 'step', lambda *_: model.frozen.bias.data.add_(0.01))"),
        "update",
        "frozen weights moved: frozen.bias",
    ),
    "leaking": (
        planted("kept = []\nafter(Zero, 'step', lambda *_: kept.append(torch.ones(1 << 17)))"),
        "leak",
        "grows by at least 0.5 MiB",
    ),
    "forgetful": (
        planted(
            "after(Zero, 'load_state_dict', lambda _, zero, *more: "
            "[state['exp_avg_sq'].zero_() for state in zero.optimizer.state.values()])"
        ),
        "resume",
        "the optimizer's exp_avg_sq of words.weight",
    ),
    "buffer-not-loaded": (
        planted("model._load_from_state_dict = lambda *args, **kwargs: None"),
        "resume",
        "the buffer seen",
    ),
    "bad-export": (
        planted(
            "from deepspeed.utils import zero_to_fp32 as tool\n"
            "after(tool, 'get_fp32_state_dict_from_zero_checkpoint', lambda found, *_: "
            "found.update({'head.bias': found['head.bias'].bfloat16().float()}))"
        ),
        "export",
        "1 of 7 weights are wrong: head.bias",
    ),
}
# Every check has another fault in the quicker tests.
SECOND_FAULTS = ("sparse-rows-lost", "stale", "thawed", "buffer-not-loaded")
PHASES = {"leak": "train", "resume": "checkpoint", "export": "checkpoint"}


@pytest.mark.parametrize("name", [pytest.param(name, marks=full) if name in SECOND_FAULTS else name for name in FAULTS])
def test_a_planted_fault_fails_its_own_check_and_no_other(real, name):
    workload, check, words = FAULTS[name]
    scripts(real, {name: workload})
    real.run("run", expect=1)
    assert (failed_checks(real), real.row()["phase"]) == ({check}, PHASES.get(check, "numerics"))
    assert words in real.row()["error"]
    assert [found["status"] for found in checks(real).values()].count("passed") >= 4


def test_ranks_that_drift_apart(real):
    drift = "after(Zero, 'step', lambda *_: model.head.weight.data.add_(0.01 * (os.environ['RANK'] == '0')))"
    scripts(real, {"drift": planted(drift, ranks=2)})
    real.run("run", expect=1)
    assert failed_checks(real) == {"replicas", "resume"}  # a checkpoint holds rank 0's weights
    assert "at step 1 the ranks hold different weights for head.weight" in real.row()["error"]


def from_step_3(code):
    return "--each-step", f"if engine.global_steps == 2 and engine.is_gradient_accumulation_boundary(): {code}"


@full
@pytest.mark.parametrize("optimizer", ["AdamW(lr=2e-3)", "config"])
def test_a_weight_that_is_unfrozen_after_the_start_is_never_trained(real, optimizer):
    words = ("--all-weights", "--optimizer", optimizer)
    config = {"optimizer": {"type": "AdamW", "params": {"torch_adam": True}}} if optimizer == "config" else {}
    thawed = loop(*words, *from_step_3("model.frozen.requires_grad_()"), config=config, checks={"resume": False})
    scripts(real, {"thawed": thawed, "frozen": loop(*words, config=config)}, stages=[2, 3])
    real.run("run", expect=1)
    for stage in (2, 3):
        assert failed_checks(real, stage=stage, workload="thawed") == {"update"}
        error = real.row(stage=stage, workload="thawed")["error"]
        assert error.startswith("at step 4 the engine doesn't train frozen.weight, frozen.bias")
        assert real.row(stage=stage, workload="frozen")["status"] == "passed"


@full
def test_a_weight_that_is_frozen_later_and_a_buffer_of_nan_are_no_fault_of_a_checkpoint(real):
    unset = "model.register_buffer('best', torch.tensor(torch.nan))"
    scripts(real, {"odd": loop("--plant", unset, *from_step_3("model.head.requires_grad_(False)"))}, stages=[2, 3])
    real.run("run")
    assert {row["not_checked"] for row in real.csv()} == {"replicas"}


@full
def test_weights_that_zero_3_does_not_save_are_explained(real):
    scripts(real, {"unowned": loop()}, stages=[3])
    real.write("loop.py", (real.folder / "loop.py").read_text().replace("optimizer = None", "del weights[0]"))
    real.run("run", expect=1)
    assert failed_checks(real) == {"trained", "resume"}
    assert "only if its requires_grad is off" in checks(real)["resume"]["detail"]


def test_a_rate_of_0_never_passes(real):
    scripts(real, {"idle": loop("--optimizer", "AdamW(lr=0)")})
    real.run("run", expect=3)
    assert real.row()["error"] == "none of 50 optimizer steps can be judged: the learning rate was 0 throughout"


def test_fp16_goes_on_past_its_skipped_steps(real):
    scripts(real, {"half": loop(config={**FP16, "gradient_clipping": 0.5})}, steps=2, stages=[3])
    real.run("run")
    steps = real.csv("steps.csv")
    assert real.row()["dtype"] == "fp16" and len(steps) > 2
    assert [bool(step["used_norm"]) for step in steps] == [False] * (len(steps) - 1) + [True]
    assert float(steps[-1]["used_norm"]) == pytest.approx(0.5, rel=0.01) and float(steps[-1]["grad_norm"]) > 1
    assert_far_below_the_limits(real)


def test_what_cannot_be_judged_is_skipped_with_its_reason(real):
    no_room = "import shutil\nshutil.disk_usage = lambda path: argparse.Namespace(free=1000)"
    scripts(real, {"odd": loop("--optimizer", "RMSprop()", "--plant", no_room)})
    out = real.run("run").out
    found = checks(real)
    assert found["gradients"]["status"] == "passed" and real.row()["not_checked"] == "update replicas export resume"
    assert "doesn't know the rule of RMSprop" in out and "MiB of disk" in found["resume"]["detail"]


@full
def test_a_compiled_loop_on_two_ranks(real):
    scripts(real, {"loop": loop("--compile", ranks=2, config={"gradient_clipping": 0.5})}, stages=[3])
    real.run("run")
    assert (real.row()["backend"], real.row()["not_checked"]) == ("aot_eager", "") and int(
        real.row()["model_graphs"]
    ) > 0
    assert_far_below_the_limits(real)


RIGHT = {
    "sgd": loop("--optimizer", "SGD(lr=0.01, momentum=0.8, dampening=0.1, weight_decay=0.1)"),
    "adam": loop("--optimizer", "Adam(lr=1e-5, weight_decay=0.1, amsgrad=True)", config={"bf16": {"enabled": False}}),
    "adagrad": loop("--optimizer", "Adagrad(lr=0.01, lr_decay=0.1, weight_decay=0.1)", stages=[1, 2]),
    "fp32-sums": loop(config={"data_types": {"grad_accum_dtype": "fp32"}, "gradient_clipping": 0.3}, stages=[1]),
    "offload": loop(config=ANY_OPTIMIZER, zero={**OFFLOAD, "round_robin_gradients": True}, stages=[2]),
    "all-offload": loop(config=ANY_OPTIMIZER, zero={**OFFLOAD, "offload_param": {"device": "cpu"}}, stages=[3]),
    "masking-hook": loop("--plant", "model.words.weight.register_hook(lambda found: found * 0.5)", stages=[2]),
}


@full
@pytest.mark.parametrize("name", RIGHT)
def test_right_training_stays_far_below_every_limit(real, name):
    scripts(real, {name: {"stages": [0, 3], **RIGHT[name]}}, stages=[0, 1, 2, 3], ranks=2)
    real.run("run")
    assert {row["not_checked"] for row in real.csv()} <= {"", "export"}
    assert_far_below_the_limits(real)


@full
@pytest.mark.parametrize(("kind", "zero"), [("AdamW", {}), ("Adam", OFFLOAD), ("Lion", OFFLOAD), ("Adagrad", OFFLOAD)])
def test_deepspeeds_own_optimizers(real, kind, zero):
    config = {"optimizer": {"type": kind, "params": {"lr": 1e-3, "weight_decay": 0.1}}}
    config["bf16"] = {"enabled": kind != "Lion"}  # in bf16, rounding flips some signs of the small model's Lion
    scripts(real, {"own": loop("--optimizer", "config", config=config, zero=zero)})
    real.run("run")
    assert checks(real)["update"]["status"] == "passed"
    assert_far_below_the_limits(real)


@full
def test_a_script_that_clips_by_itself_is_not_blamed_on_the_stack(real):
    scripts(
        real,
        {"own": loop("--optimizer", "SGD(lr=0.1)", "--each-step", "torch.nn.utils.clip_grad_norm_(weights, 0.01)")},
        stages=[0],
    )
    real.run("run")
    assert "changes the gradients itself" in checks(real)["gradients"]["detail"]


@full
@pytest.mark.parametrize(("version", "failed"), [("0.16.0", {"export"}), ("0.16.1", set())])
def test_the_release_whose_export_is_wrong(real, version, failed):
    scripts(real, {"loop": loop("--compile")}, "torch2.8")
    real.run("run", "--with", f"deepspeed=={version}", expect=len(failed))
    assert failed_checks(real, stack=f"torch2.8+deepspeed-{version}") == failed


@full
@pytest.mark.parametrize(
    ("layout", "stage", "not_checked"),
    [
        ("plain", 2, set()),
        ("experts", 2, {"export"}),
    ],
)
def test_other_ways_to_drive_and_divide_a_model(real, layout, stage, not_checked):
    config = {**CONFIG, "gradient_clipping": 0.1, "bf16": {"enabled": True}}
    workload = {"script": f"layouts.py {{ds_config}} {layout}", "ds_config": config, "ranks": 2, "timeout": 600}
    scripts(real, {layout: workload}, stages=[stage])
    real.run("run")
    assert set(real.row()["not_checked"].split()) - {"settings"} == not_checked
    assert all(0.5 < float(step["loss"]) < 2 for step in real.csv("steps.csv"))
    assert_far_below_the_limits(real)
