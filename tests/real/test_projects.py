"""Well-known projects, installed by name and started with their own commands, with no matrix.yaml."""

import json
import shlex
import shutil

import pytest

from tests.support.parity import statuses
from tests.support.scripts import TRAINER_CONFIG
from tests.support.workspace import ROOT

pytestmark = [pytest.mark.real, pytest.mark.full]
TRL = "--model_name_or_path model --output_dir out --accelerate_config zero2 --per_device_train_batch_size 2"
RECIPE = """
    {model_name_or_path: model, stage: sft, do_train: true, finetuning_type: lora, deepspeed: ds.json, bf16: true,
     dataset: own, dataset_dir: alpaca, template: qwen, output_dir: out, report_to: none, warmup_steps: 0,
     per_device_train_batch_size: 1, gradient_accumulation_steps: 2}
"""
SWIFT = "--model model --model_type qwen2 --template qwen --tuner_type full --dataloader_num_workers 0"
PROJECTS = {
    "trl-sft": ("trl==1.20.0", f"trl sft {TRL} --dataset_name chats"),
    "trl-dpo": ("trl==1.20.0", f"trl dpo {TRL} --dataset_name pairs"),
    "llamafactory": ("llamafactory==0.9.5\ntorchaudio==2.8.0", "FORCE_TORCHRUN=1 llamafactory-cli train sft.yaml"),
    "swift": (
        "ms-swift==4.6.0\ntorchvision",
        f"NPROC_PER_NODE=4 swift sft {SWIFT} --dataset chats/train.jsonl --deepspeed zero2 --output_dir out",
    ),
}


def project(real, name):
    """Gives its command."""
    packages, line = PROJECTS[name]
    real.write("requirements.txt", f"{packages}\ntorch==2.8.0\ndeepspeed==0.17.5")
    real.write("sft.yaml", RECIPE)
    real.write("ds.json", json.dumps({**TRAINER_CONFIG, "zero_optimization": {"stage": 2}}))
    shutil.copy(ROOT / "tests/scripts/tiny_chat.py", real.folder)
    real.matrix({"maker": ["requirements.txt"]})
    real.run("shell", "maker", "--", "python", "tiny_chat.py")
    (real.folder / "matrix.yaml").unlink()
    return ["--json", "--steps=4", "--", *shlex.split(line)]


@pytest.mark.parametrize("name", PROJECTS)
def test_it_is_the_same_training_on_one_rank(real, name):
    answer = real.run("parity", "requirements.txt", "--only=ranks", *project(real, name)).json
    assert statuses(answer) == {"ranks": "passed"} and not (real.folder / "out").exists()


@pytest.mark.parametrize("name", ["trl-sft", "llamafactory"])
def test_a_deepspeed_that_loses_accumulated_gradients_is_no_go(real, name):
    bump = ["requirements.txt", "--with=deepspeed==0.18.2", "--no-search"]
    answer = real.run("upgrade", *bump, *project(real, name), expect=1).json
    assert (answer["rows"][0]["old"]["status"], answer["rows"][0]["new"]["phase"]) == ("passed", "numerics")
    assert any("and no further" in each["reason"] for each in answer["not_checked"])
