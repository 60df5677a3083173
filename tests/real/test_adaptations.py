"""Commands that were written for GPUs and for large models."""

import json

import pytest

from tests.real.test_audit import FOLDER, output_of
from tests.support import stand_in
from tests.support.parity import SPLIT, statuses
from tests.support.scripts import NO_SLOW_CHECKS, STACKS, scripts, two_sides

pytestmark = pytest.mark.real
full = pytest.mark.full
QUICK = {"stages": ["ddp"], "checks": {**NO_SLOW_CHECKS, "ending": False}}
TRL = [*STACKS["new"], "trl==1.21.0"]
LARGE = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
SFT = "-m trl.scripts.sft --model_name_or_path model --dataset_name chats --output_dir out --report_to none"


def parity(real, script, *options, expect=0, install=STACKS["torch2.13"], **top):
    two_sides(real, {"it": {"script": script}}, {"one": install}, **{**QUICK, **top})
    return real.run("parity", "--json", *options, expect=expect).json


def adapted(answer):
    return [adaptation["name"] for adaptation in answer["adaptations"] if adaptation["name"] != "matmul"]


def failed(answer):
    return [check["check"] for check in answer["checks"] if check["status"] == "failed"]


def test_the_substitutes_compute_what_torch_does(real):
    assert len(output_of(real, "torch2.13", FOLDER / "kernel_cases.py").splitlines()) == 7


@pytest.mark.parametrize("start", ["torchrun --nproc-per-node 2 for_gpus.py", "for_gpus.py --spawn"])
def test_a_cuda_script_is_go_on_the_cpu(real, start):
    answer = parity(real, f"{start} {SPLIT} --dtype float16")
    assert statuses(answer) == dict.fromkeys(("accumulation", "ranks", "kernels", "precision"), "passed")
    assert adapted(answer) == ["device"]
    assert "go on the CPU" in (real.results / "parity.md").read_text()


def test_as_it_is_it_gets_no_verdict(real):
    answer = parity(real, "for_gpus.py", "--as-is", expect=3)
    assert answer["adaptations"] == [] and "NCCL" in answer["rows"][0]["error"]


def test_a_script_that_takes_rank_for_nccl_is_started_without_it(real):
    answer = parity(real, "python for_gpus.py --on-cpu")
    assert (adapted(answer), answer["rows"][0]["ranks"]) == ([], 1)


@pytest.mark.parametrize(
    ("words", "failing"),
    [("varlen", []), ("varlen --fault one-sample", ["attention"]), ("flash --fault sees-ahead", ["attention"])],
)
def test_flash_attention_gives_way_and_a_fault_in_its_caller_shows(real, words, failing):
    answer = parity(real, f"for_gpus.py --attention {words}", "--ranks=1", expect=len(failing))
    assert (adapted(answer), failed(answer)) == (["device", "kernels"], failing)
    assert "the kernels that were replaced" in [limit["check"] for limit in answer["not_checked"]]


def test_a_hand_written_model_that_is_too_large_is_stopped_with_its_size(real):
    (row,) = parity(real, "for_gpus.py --on-cpu --width 40000", "--ranks=1", expect=3)["rows"]
    assert "6.4B weights" in row["error"]


def test_a_cuda_script_is_a_row_of_the_matrix_and_gets_no_graph_break(real):
    scripts(real, {"it": {"script": "for_gpus.py --compile"}}, **QUICK)
    real.run("run")
    row = real.row(workload="it")
    assert (row["status"], row["breaks"]) == ("passed", "0") and "adapted: " in row["note"]


@full
@pytest.mark.parametrize(("fault", "status"), [("", "passed"), ("--fault kernel", "failed")])
def test_on_the_simulated_device_a_planted_kernel_fails_the_axis_device(real, fault, status):
    stand_in.on_the_stand_in(real, {"it": {"script": f"for_gpus.py {fault}"}}, ranks=1, **QUICK)
    answer = real.run("parity", "--json", expect=int(bool(fault))).json
    assert (statuses(answer), adapted(answer)) == ({"kernels": "passed", "device": status}, ["device"])


@full
def test_an_upgrade_adapts_both_sides(real):
    two_sides(
        real, {"it": {"script": "for_gpus.py"}}, {name: STACKS[name] for name in ("torch2.8", "torch2.13")}, **QUICK
    )
    answer = real.run("upgrade", "torch2.8", "torch2.13", "--json").json
    assert adapted(answer) == ["device"]


def with_a_large_model(real, stacks, script, **top):
    """Its folder has a config and a tokenizer, and no weights."""
    two_sides(real, {"it": {"script": script}}, stacks, **{**QUICK, **top})
    real.run("shell", f"cpu-ddp({next(iter(stacks))})", "--", "python", "tiny_chat.py")
    config = json.loads((real.folder / "model/config.json").read_text())
    real.write("model/config.json", json.dumps({**config, **LARGE, "layer_types": None, "num_key_value_heads": 8}))
    (real.folder / "model/model.safetensors").unlink()


@full
@pytest.mark.parametrize(
    ("options", "adaptations"),
    [
        ("--attn_implementation flash_attention_2 --tf32 true", ["small-model", "device", "kernels"]),
        ("--use_liger_kernel true --optim adamw_bnb_8bit", ["small-model", "kernels"]),
        ("--use_peft true --load_in_4bit true", ["small-model"]),
    ],
)
def test_trl_trains_a_small_copy_of_a_model_that_has_no_weights_here(real, options, adaptations):
    with_a_large_model(real, {"one": [*TRL, "liger-kernel", "bitsandbytes"]}, f"{SFT} {options}", ranks=1)
    answer = real.run("parity", "--json", "--only=kernels").json
    assert adapted(answer) == adaptations


@full
def test_both_sides_of_an_upgrade_get_the_same_copy_and_another_size_is_not_go(real):
    stacks = {"one": TRL, "two": [*TRL, "six"]}
    with_a_large_model(real, stacks, SFT, ranks=1)
    assert adapted(real.run("upgrade", "one", "two", "--json").json) == ["small-model"]
    config = json.loads((real.folder / "model/config.json").read_text())
    for file in (real.folder / "model").iterdir():
        real.write(f"deeper/{file.name}", file.read_text())
    real.write("deeper/config.json", json.dumps({**config, "num_hidden_layers": 96}))
    deeper = SFT.replace("path model", "path deeper")
    done = real.run("upgrade", "one", "--json", "--no-search", "--new-command", deeper, "--", *SFT.split(), expect=3)
    assert done.json["verdict"] == "could-not-tell"


@full
def test_small_copies_of_the_hardest_architectures_train(real):
    names = ["bamba", "deepseek_v3", "gemma4_text", "llama", "mamba2", "qwen3_next", "zamba2", "llava", "qwen2_vl"]
    lines = output_of(real, "new", FOLDER / "small_copies.py", *names).splitlines()
    results = [json.loads(line) for line in lines if line.startswith("{")]
    assert {result["name"]: result["result"] for result in results} == dict.fromkeys(names, "trains")


FABRIC = """
import lightning, torch
fabric = lightning.Fabric(accelerator="cuda", devices=8, strategy="ddp")
fabric.launch()
fabric.seed_everything(0)
model = torch.nn.Linear(8, 1)
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
for batch in fabric.setup_dataloaders(torch.utils.data.DataLoader(torch.randn(256, 8), 4)):
    fabric.backward(model(batch).square().mean())
    optimizer.step()
    optimizer.zero_grad()
"""
RAY = """
from ray.train import ScalingConfig
from ray.train.torch import TorchTrainer
TorchTrainer(lambda: None, scaling_config=ScalingConfig(num_workers=2)).fit()
"""


@full
def test_fabric_is_followed(real):
    real.write("own.py", FABRIC)
    answer = parity(real, "own.py", "--only=ranks", install=[*STACKS["torch2.13"], "lightning"])
    assert statuses(answer) == {"ranks": "passed"}


@full
def test_ray_train_is_refused_by_name(real):
    real.write("own.py", RAY)
    answer = parity(real, "own.py", expect=3, install=[*STACKS["torch2.13"], "ray[train]"])
    assert "Ray Train" in answer["reason"]


@full
def test_a_requirement_for_flash_attention_is_done_without(real):
    answer = parity(real, "for_gpus.py --attention flash", "--ranks=1", install=[*STACKS["torch2.13"], "flash-attn"])
    assert adapted(answer) == ["device", "kernels"]
