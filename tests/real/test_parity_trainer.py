"""`parity` on Trainer: public faults fail their axis, and right releases and new architectures pass."""

import shutil

import pytest

from tests.real.test_same_fine_tuning import NEW_TORCH, OLD_TORCH, save_scaled_gemma
from tests.support.parity import axes_of, first_difference, statuses
from tests.support.scripts import NO_SLOW_CHECKS, STACKS, fine_tune, two_sides
from tests.support.workspace import ROOT

pytestmark = [pytest.mark.real, pytest.mark.full]
RESTARTED = {"checks": {"resume": True}}


def stacks(real, workload, **sides):
    stages = workload.get("stages", [2])
    two_sides(real, {"it": workload}, sides, ranks=1, steps=6, stages=stages, checks=NO_SLOW_CHECKS)


def parity(real, *words, expect=0):
    return real.run("parity", "--json", *words, expect=expect).json


def releases(common, package, good, bad):
    return {"good": [*common, f"{package}=={good}"], "bad": [*common, f"{package}=={bad}"]}


TOKEN_MEAN = releases([*OLD_TORCH, "accelerate==1.4.0"], "transformers", "4.49.0", "4.45.2"), fine_tune()
RANK_MEAN = releases([*OLD_TORCH, "accelerate==1.9.0"], "transformers", "4.54.1", "4.53.3"), fine_tune(ranks=2)
INIT_SKIPPED = releases(NEW_TORCH, "transformers", "5.3.0", "5.2.0"), fine_tune("--from_config", stages=[3])
RESUME_ORDER = (
    releases([*OLD_TORCH, "transformers==4.57.6"], "accelerate", "1.15.0", "1.14.0"),
    fine_tune(**RESTARTED),
)


@pytest.mark.parametrize(
    ("sides", "workload", "axis", "kinds"),
    [
        (*TOKEN_MEAN, "accumulation", ("loss", "gradient")),
        (*RANK_MEAN, "ranks", ("loss", "gradient")),
        (*INIT_SKIPPED, "stage", ("start",)),
        (*RESUME_ORDER, "restart", ("data",)),
    ],
    ids=["mean over micro-batches", "mean over ranks", "initialisation skipped", "second epoch's order"],
)
def test_a_public_fault_fails_its_axis_on_the_bad_release_alone(real, sides, workload, axis, kinds):
    stacks(real, workload, **sides)
    assert statuses(parity(real, "good", "--only", axis)) == {axis: "passed"}
    assert first_difference(parity(real, "bad", "--only", axis, expect=1), axis)[0] in kinds


def test_buffers_that_zero_3_does_not_load_fail_the_stage(real):
    sides = releases(NEW_TORCH, "transformers", "5.6.0", "5.5.4")
    save_scaled_gemma(real, sides["good"])
    stacks(real, fine_tune("--model base", stages=[3]), **sides)
    assert statuses(parity(real, "good", "--only=stage")) == {"stage": "passed"}
    found = first_difference(parity(real, "bad", "--only=stage", expect=1), "stage")
    assert found == ("start", "model.layers.1.layer_scalar")


@pytest.mark.parametrize(
    ("sides", "workload", "axis"), [(*TOKEN_MEAN, "accumulation"), (*INIT_SKIPPED, "stage")], ids=["mean", "start"]
)
def test_an_upgrade_that_fixes_an_axis_is_go(real, sides, workload, axis):
    stacks(real, workload, **sides)
    findings = real.run("upgrade", "bad", "good", "--no-search", "--json").json["findings"]
    assert any(each["level"] == "gain" and f"the axis `{axis}`" in each["text"] for each in findings)


SHORT_EPOCHS = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed
set_seed(0)
sizes = dict(vocab_size=50, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
rows = [dict(input_ids=tokens, labels=tokens) for tokens in torch.randint(3, 50, (92, 8))]
split = dict(per_device_train_batch_size=4, gradient_accumulation_steps=8)
arguments = TrainingArguments("out", num_train_epochs=10, learning_rate=1e-3, **split)
Trainer(LlamaForCausalLM(LlamaConfig(**sizes)), arguments, train_dataset=rows).train()
"""


def test_an_epoch_that_loses_its_last_batches_fails_the_accumulation(real):
    real.write("short.py", SHORT_EPOCHS)
    sides = releases(["torch==2.8.0", "accelerate==1.15.0"], "transformers", "4.52.4", "4.51.3")
    stacks(real, {"script": "short.py", "stages": ["ddp"]}, **sides)
    parity(real, "good", "--only=accumulation")
    assert first_difference(parity(real, "bad", "--only=accumulation", expect=1), "accumulation") == ("length", "")


def test_a_right_fine_tuning_passes_every_axis_in_bf16(real):
    stacks(real, fine_tune("--bf16 --dropout 0.1", stages=[3], ranks=2, **RESTARTED), new=STACKS["new"])
    answer = parity(real)
    axes = ["stage", "accumulation", "ranks", "restart", "kernels", "precision"]
    assert statuses(answer) == dict.fromkeys(axes, "passed")
    assert "inside the second epoch" in axes_of(answer)["restart"]["detail"]


ARCHITECTURES = (
    "apertus1p5_text axk2 beam cohere2_moe deepseek_v32 dory flint gemma4_unified_text granitemoe_swa hrm_text hy_v4 "
    "kolibri1 lfm3 minicpm5_moe qwen4_moe_text"
)


def architecture(real, name):
    shutil.copy(ROOT / "tests/scripts/tiny_model.py", real.folder)
    real.matrix({"maker": STACKS["new"]})
    real.run("shell", "maker", "--", "python", "tiny_model.py", name)
    stacks(real, fine_tune(f"--model {name}", stages=[3], ranks=2, **RESTARTED), new=STACKS["new"])


def test_a_frozen_weight_that_loading_thaws_below_stage_3(real):
    architecture(real, "laguna")
    answer = parity(real, "--only=stage", expect=1)
    assert first_difference(answer, "stage") == ("start", "model.layers.1.mlp.gate.e_score_correction_bias")
    assert "affected only if a later step" in axes_of(answer)["stage"]["detail"]


def test_a_model_that_zero_3_cannot_load(real):
    architecture(real, "lara_mini")
    assert "Failed to apply weight conversion" in parity(real, expect=3)["reason"]


@pytest.mark.parametrize("name", ARCHITECTURES.split())
def test_a_new_architecture(real, name):
    architecture(real, name)
    answer = parity(real)
    judged = {"kernels": "passed", **statuses(answer)}  # some have only eager attention
    for axis in ("accumulation", "ranks"):
        if judged[axis] == "warning" and "through the routers' losses" in axes_of(answer)[axis]["detail"]:
            judged[axis] = "passed"
    assert judged == dict.fromkeys(["stage", "accumulation", "ranks", "restart", "kernels"], "passed")
    said = axes_of(answer)["restart"]["detail"]  # in some models the noise hides a resume on one rank
    assert "same when resumed on one rank" in said or "Not compared: a resume on another number of ranks" in said
