"""The checks of what is learned and saved, on real libraries: correct trainings pass, and public faults fail."""

import ast

import pytest

from tests.support.parity import axes_of
from tests.support.scripts import HUGGING_FACE, NO_SLOW_CHECKS, TRAINER_CONFIG, two_sides
from tests.support.workspace import ROOT

pytestmark = [pytest.mark.real, pytest.mark.full]
NEWEST = ["torch==2.13.0", "transformers==5.27.1", *HUGGING_FACE, "trl==1.21.0", "diffusers==0.44.0", "pillow"]
FAULTY = ["torch==2.13.0", "transformers==5.11.0", "accelerate==1.13.0", "peft==0.19.1"]
TRAININGS = [
    node.name
    for node in ast.parse((ROOT / "tests/scripts/zoo.py").read_text()).body
    if getattr(node, "decorator_list", None)
]


def parity(real, install, script, *options, expect=0, **top):
    top = {"stages": ["ddp"], "ranks": 1, "checks": NO_SLOW_CHECKS, **top}
    two_sides(real, {"it": {"script": script, **top.pop("keys", {})}}, {"one": install}, **top)
    real.run("shell", "cpu-ddp(one)" if top["stages"] == ["ddp"] else "cpu-zero3(one)", "--", "python", "tiny_chat.py")
    answer = real.run("parity", "--json", *options, expect=expect).json
    judged = {check["check"]: check["status"] for check in answer["checks"]}
    return judged | {name: axis["status"] for name, axis in axes_of(answer).items()}


def objections(statuses):
    return {name for name, status in statuses.items() if status not in ("passed", "skipped")}


@pytest.mark.parametrize("name", TRAININGS)
def test_a_correct_training_is_go_without_a_warning(real, name):
    statuses = parity(real, NEWEST, f"zoo.py {name}")
    assert (objections(statuses), statuses["reload"], statuses["trained"]) == (set(), "passed", "passed")


@pytest.mark.parametrize(
    ("name", "failing"),
    [
        ("git_captions", "targets"),
        ("moonshine_speech", "targets"),
        ("mbart_causal", "targets"),
        ("doge_sdpa", "attention"),
        ("roformer_causal", "attention"),
        ("adapter_head", "reload"),
        ("compiled_state", "reload"),
    ],
)
def test_a_public_fault_is_named(real, name, failing):
    assert objections(parity(real, FAULTY, f"public_faults.py {name}", "--only=reload", expect=1)) == {failing}


@pytest.mark.parametrize("name", ["git_captions", "moonshine_speech", "doge_sdpa", "roformer_causal"])
def test_the_release_that_has_fixed_it_passes(real, name):
    assert objections(parity(real, NEWEST, f"public_faults.py {name}", "--only=reload")) == set()


def old(transformers, *more):
    return ["torch==2.8.0", f"transformers=={transformers}", *more]


TRL = old("4.51.3", "accelerate==1.6.0", "datasets==3.5.0")
DIFFUSERS = old("4.51.3", "accelerate==1.6.0", "peft==0.15.2")


@pytest.mark.parametrize(
    ("script", "good", "bad", "failing"),
    [
        ("public_faults.py padded_with_eos", [*TRL, "trl==0.16.1"], [*TRL, "trl==0.16.0"], "targets"),
        ("zoo.py causal_packed", old("4.53.3", "accelerate==1.8.1"), old("4.52.4", "accelerate==1.8.1"), "attention"),
        ("zoo.py diffusion_lora", [*DIFFUSERS, "diffusers==0.34.0"], [*DIFFUSERS, "diffusers==0.33.1"], "reload"),
    ],
    ids=["never learns to stop", "packed samples leak", "a LoRA loses its alpha"],
)
def test_an_upgrade_that_brings_such_a_fault_is_no_go_and_one_that_fixes_it_is_go(real, script, good, bad, failing):
    top = {"stages": ["ddp"], "ranks": 1, "checks": NO_SLOW_CHECKS}
    two_sides(real, {"it": {"script": script}}, {"good": good, "bad": bad}, **top)
    real.run("shell", "cpu-ddp(good)", "--", "python", "tiny_chat.py")
    findings = real.run("upgrade", "good", "bad", "--no-search", "--json", expect=1).json["findings"]
    assert any(finding["level"] == "no-go" and f"`{failing}`" in finding["text"] for finding in findings)
    real.run("upgrade", "bad", "good", "--no-search")


def test_experts_that_a_resume_does_not_load_are_named_first(real):
    parity(real, NEWEST, "zoo.py experts", "--only=restart", expect=1, checks={"resume": True})
    (restart,) = (line for line in real.csv("parity.csv") if line["axis"] == "restart")
    assert '"kind": "start"' in restart["first_difference"] and ".mlp." in restart["first_difference"]


@pytest.mark.parametrize("name", ["causal_checkpointed", "trl_sft"])
def test_a_sharded_model_in_bf16_passes_the_new_axes(real, name):
    zero = {"stage3_gather_16bit_weights_on_model_save": True, "reduce_bucket_size": 100_000}
    keys = {"ds_config": {**TRAINER_CONFIG, "zero_optimization": zero}}
    script = f"zoo.py {name} --bf16=true --deepspeed {{ds_config}}"
    options = ["--only=checkpointing,kernels,precision,reload"]
    statuses = parity(real, [*NEWEST, "deepspeed==0.20.3"], script, *options, stages=[3], ranks=2, keys=keys)
    assert (objections(statuses), statuses["attention"]) == (set(), "passed")


def test_a_zero_3_that_gathers_no_weights_has_saved_no_model(real):
    keys = {"ds_config": {**TRAINER_CONFIG, "zero_optimization": {"reduce_bucket_size": 100_000}}}
    script, install = "zoo.py classification --deepspeed {ds_config}", [*NEWEST, "deepspeed==0.20.3"]
    statuses = parity(real, install, script, "--only=reload", expect=3, stages=[3], keys=keys)
    assert (statuses["reload"], statuses["ending"]) == ("error", "passed")


def test_a_lora_that_a_pipeline_saves_without_its_alpha_fails(real):
    assert objections(parity(real, NEWEST, "public_faults.py pipeline_lora", "--only=reload", expect=1)) == {"reload"}
    assert "output is off" in real.csv("parity.csv")[0]["detail"]
