"""Trainer on released stacks: right upgrades stay go, and public faults and small planted changes don't."""

import re

import pytest

from tests.support.scripts import NO_SLOW_CHECKS, STACKS, by_workload, fine_tune, two_sides

pytestmark = [pytest.mark.real, pytest.mark.full]
RESTARTED = {"checks": {"resume": True}}
OLD_TORCH = ["torch==2.8.0", "deepspeed==0.17.5"]
NEW_TORCH = ["torch==2.13.0", "deepspeed==0.20.3", "accelerate==1.16.0"]


def upgrade(real, workloads, old, new, expect, **top):
    two_sides(real, workloads, {"old": old, "new": new}, **{"ranks": 1, "steps": 8, "checks": NO_SLOW_CHECKS, **top})
    done = real.run("upgrade", "old", "new", "--no-search", "--json", expect=expect)
    print(*re.findall(r"(?m)^  (?:ZeRO.*(?:differ by|last bit)|no-go|could-not-tell|change).*", done.err), sep="\n")
    return done


def save_model(real, stack, code):
    """Writes ./base with that stack's own transformers."""
    real.write(
        "make_base.py", f"import torch, transformers\ntorch.manual_seed(2)\n{code}\nmodel.save_pretrained('base')"
    )
    real.matrix({"maker": {"install": stack, "python": ">=3.10,<3.14"}})
    shell = real.start("shell", "maker", "--", "python", "make_base.py")
    assert shell.communicate() and shell.returncode == 0


RIGHT = {
    "fp32": fine_tune(**RESTARTED),
    "bf16": fine_tune("--bf16"),
    "fp16": fine_tune("--fp16", steps=12),
    "dropout": fine_tune("--bf16 --dropout 0.1", **RESTARTED),
    "dropout-fp32": fine_tune("--dropout 0.1"),
    "lora": fine_tune("--bf16 --lora"),
    "lora-dropout": fine_tune("--lora --dropout 0.1"),
    "drawn": fine_tune("--bf16 --from_config"),
    "qwen": fine_tune("--bf16 --model qwen2"),
    "neox": fine_tune("--model gpt_neox"),
    "fast": fine_tune("--bf16 --learning_rate 1e-2"),
    "sgd": fine_tune("--bf16 --optim sgd"),
    "rmsprop": fine_tune("--optim rmsprop"),
    "checkpointed": fine_tune("--bf16 --gradient_checkpointing"),
    "compiled": fine_tune("--bf16", backend="aot_eager", gates={"breaks": "off"}),
    "pretrained": fine_tune("--model distilbert/distilgpt2", steps=4),
}
SPLIT = {
    "bf16": fine_tune("--bf16", stages=[2]),
    "sharded": fine_tune("--bf16", stages=[3], **RESTARTED),
    "fp32": fine_tune(stages=[3]),
}


@pytest.mark.parametrize("names", [list(RIGHT)[at::4] for at in range(4)], ids="-".join)
def test_an_upgrade_of_everything_is_go(real, names):
    upgrade(real, {name: RIGHT[name] for name in names}, STACKS["old"], STACKS["new"], 0, gates={"memory": "off"})


def test_a_release_that_loses_adagrads_groups_fails_by_itself(real):
    done = upgrade(real, {"it": fine_tune("--optim adagrad")}, STACKS["new"], STACKS["old"], 1)
    assert "IndexError" in done.json["findings"][0]["text"] and "probe failed" not in done.err


def test_it_is_go_on_two_ranks(real):
    upgrade(real, SPLIT, STACKS["old"], STACKS["new"], 0, ranks=2, stages=[2, 3], gates={"memory": "off"})


def test_experts_are_compared_though_the_release_fuses_them(real):
    shape = "hidden_size=48, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2"
    config = f"transformers.MixtralConfig({shape}, vocab_size=160, num_local_experts=4, initializer_range=0.05)"
    save_model(real, STACKS["old"], f"model = transformers.MixtralForCausalLM({config})")
    workloads = {"bf16": fine_tune("--model base --bf16"), "fp32": fine_tune("--model base")}
    done = upgrade(real, workloads, STACKS["old"], STACKS["new"], 0, gates={"memory": "off"})
    assert "renamed or fused" in done.err and "that only" not in done.err


@pytest.mark.parametrize(
    ("common", "good", "bad", "workload", "kinds"),
    [
        ([*OLD_TORCH, "accelerate==1.4.0"], "4.49.0", "4.45.2", fine_tune(), ("loss", "gradient")),
        ([*OLD_TORCH, "accelerate==1.9.0"], "4.54.1", "4.53.3", fine_tune(ranks=2), ("loss", "gradient")),
        (NEW_TORCH, "5.3.0", "5.2.0", fine_tune("--from_config", stages=[3]), ("start",)),
    ],
    ids=["a mean of means over micro-batches", "a mean of means over ranks", "ZeRO-3 skips the initialisation"],
)
def test_a_public_fault_has_its_kind(real, common, good, bad, workload, kinds):
    sides = [[*common, f"transformers=={version}"] for version in (good, bad)]
    level, kind, _ = by_workload(upgrade(real, {"it": workload}, *sides, 1, stages=workload.get("stages", [2])).json)[
        "it"
    ]
    assert level == "no-go" and kind in kinds


def save_scaled_gemma(real, stack):
    """One of its buffers is not what a new model has."""
    heads = "num_attention_heads=2, num_key_value_heads=2, head_dim=16, global_head_dim=16"
    shape = f"hidden_size=32, intermediate_size=64, num_hidden_layers=2, {heads}, hidden_size_per_layer_input=0"
    config = f"transformers.Gemma4TextConfig({shape}, vocab_size=160, layer_types=['full_attention'] * 2)"
    scaling = "model.model.layers[1].layer_scalar /= 2"
    save_model(real, stack, f"model = transformers.Gemma4ForCausalLM({config})\n{scaling}")


def test_buffers_that_zero_3_does_not_load_are_another_start(real):
    good, bad = ([*NEW_TORCH, f"transformers=={version}"] for version in ("5.6.0", "5.5.4"))
    save_scaled_gemma(real, good)
    answer = upgrade(real, {"it": fine_tune("--model base")}, good, bad, 1, stages=[3]).json
    assert by_workload(answer)["it"] == ("no-go", "start", "model.layers.1.layer_scalar")


def test_a_trainer_that_cannot_resume_olds_lora_checkpoint_is_no_go(real):
    common = ["torch==2.8.0", "deepspeed==0.20.3", "accelerate==1.16.0", "peft==0.22.0"]
    old, new = ([*common, f"transformers=={version}"] for version in ("4.57.1", "5.27.1"))
    answer = upgrade(real, {"it": fine_tune("--lora", **RESTARTED)}, old, new, 1).json
    assert (answer["parts"]["training"], answer["parts"]["checkpoints"]) == ("go", "no-go")
    assert re.search(r"the script fails: IndexError.*\(at fine_tune.py:\d+", str(answer["findings"]))


LAYER = "model.model.layers[1]"
# The code, the kind, and whether it shows through bf16's noise.
PLANTS = {
    "norm-eps": (f"{LAYER}.input_layernorm.variance_epsilon = 1e-5", "forward", False),
    "attention-scale": (f"{LAYER}.self_attn.scaling *= 1.01", "forward", False),
    "activation": (f"{LAYER}.mlp.act_fn = torch.nn.GELU()", "forward", True),
    "smoothing": ("arguments.label_smoothing_factor = 0.01", "gradient", True),
    "gradient": (f"{LAYER}.mlp.up_proj.weight.register_hook(lambda grad: grad * 0.99)", "gradient", False),
    "adam-eps": ("arguments.adam_epsilon = 2e-8", "settings", True),
    "clipping": ("arguments.hf_deepspeed_config.config['gradient_clipping'] = 0.99", "settings", True),
    "decayed-norms": (
        "transformers.Trainer.get_decay_parameter_names = lambda _, m: list(m.state_dict())",
        "settings",
        True,
    ),
    "warm-up": ("arguments.warmup_steps = 4", "schedule", True),
    "one-step-more": ("arguments.max_steps = 101", "schedule", True),
    "one-frozen": (f"{LAYER}.input_layernorm.weight.requires_grad_(False)", "start", True),
    "one-token": ("for each in samples[::7]: each['input_ids'][-1] = 2", "data", True),
}


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_small_changes_in_trainer_are_no_go_with_their_kind(real, dtype):
    """fp32 gets those that bf16's rounding hides."""
    plants = {name: each for name, each in PLANTS.items() if each[2] == (dtype == "bf16")}
    stacks = {name: {"install": STACKS["new"], "env": {"PLANT": code}} for name, (code, *_) in plants.items()}
    workloads = {"it": fine_tune("--bf16" if dtype == "bf16" else "")}
    two_sides(real, workloads, {"plain": STACKS["new"], **stacks}, steps=8, checks=NO_SLOW_CHECKS)
    real.run("run")
    found = {name: by_workload(real.run("compare", "plain", name, "--json", expect=1).json)["it"][1] for name in plants}
    assert found == {name: kind for name, (_, kind, _) in plants.items()}
