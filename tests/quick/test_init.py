"""`init` in a repository that has its own training."""

import json

import jsonschema
import pytest
import yaml

from tests.support import machine

CONFIG = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 3}}
START = "import argparse, sys, deepspeed\nparser = argparse.ArgumentParser()\n{}\ndeepspeed.initialize(config={})"
SCRIPTS = {
    "option": (START.format("parser.add_argument('-d', '--ds-config')", "x"), "--ds-config {ds_config}"),
    "deepspeeds": (START.format("deepspeed.add_config_arguments(parser)", "x"), "--deepspeed_config {ds_config}"),
    "positional": (START.format("parser.add_argument('config')", "x"), "{ds_config}"),
    "argv": (START.format("", "sys.argv[1]"), "{ds_config}"),
    "flag": (
        START.format("parser.add_argument('--deepspeed', action='store_true')\nparser.add_argument('--config')", "x"),
        "--config {ds_config}",
    ),
    "trainer": (
        "from transformers import *\nHfArgumentParser(TrainingArguments)\nSeq2SeqTrainer().train()",
        "--deepspeed {ds_config} --output_dir {output}",
    ),
    "accelerate": ("import accelerate\naccelerate.Accelerator()", ""),
}


@pytest.fixture
def team(work):
    work.write("conf/ds.json", f"// ours\n{json.dumps(CONFIG)}")
    work.write("data.json", "[1, 2]")
    work.write("requirements-docs.txt", "sphinx")
    work.write("requirements.txt", "-r base.txt")
    work.write("base.txt", "DeepSpeed==0.18.4")
    work.write("helper.py", "import deepspeed")
    work.write("broken.py", "import deepspeed\ndef (")
    return work


@pytest.mark.parametrize(("source", "arguments"), SCRIPTS.values(), ids=SCRIPTS)
def test_it_finds_the_three_files_and_how_the_script_takes_its_config(team, source, arguments):
    team.write("train.py", source)
    out = team.run("init").out
    assert "It guessed the training from train.py and conf/ds.json" in out and "It installs requirements.txt." in out
    (session,) = team.project.select([])
    (task,) = team.project.tasks(session)
    assert (str(task.key), task.section.ds_config) == ("cpu-zero3(current) train", "conf/ds.json")
    assert task.section.script == f"train.py {arguments}".strip()
    assert [package.requirement.pin for package in task.install_steps[0]] == ["0.18.4"]


def test_it_says_what_it_left_and_what_only_the_user_knows(team):
    machine.put("dev/nvidia0")
    team.write("a.json", json.dumps({"train_batch_size": 8}))
    team.write("2: my #train.py", START.format("parser.add_argument('--data', required=True)", "'./conf/ds.json'"))
    team.write("zz.py", SCRIPTS["accelerate"][0])
    out = team.run("init").out
    assert "Add values for --data" in out and "left out: zz.py, a.json" in out
    (task,) = team.project.tasks(team.project.sessions[0])
    assert (task.words, task.key.family) == (["2: my #train.py"], "cuda-zero3")


def test_an_accelerate_file_is_a_config_too(work):
    work.write("train.py", SCRIPTS["accelerate"][0])
    work.write("default.yaml", "distributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: 1")
    assert "add what the training needs" in work.run("init").out
    assert [session.name for session in work.project.select([])] == ["cpu-zero1(torch2.13)"]
    assert work.project.matrix.workloads["train"].ds_config == "default.yaml"


@pytest.mark.parametrize("script", ["", SCRIPTS["trainer"][0]], ids=["without", "with"])
def test_what_it_writes_fits_the_schema(team, script):
    team.write("train.py", script)
    team.run("init")
    schema = json.loads((team.folder / "matrix.schema.json").read_text())
    jsonschema.validate(yaml.safe_load((team.folder / "matrix.yaml").read_text()), schema)


def test_it_takes_the_command_and_keeps_its_secrets_out(team):
    token = "hf_" + "aB3" * 12
    team.write("train.sh", "torchrun train.py --deepspeed conf/ds.json")
    team.run("init", "--", f"HF_TOKEN={token}", "bash", "train.sh", "a: #b", "--hub_token", token)
    (task,) = team.project.tasks(team.project.select([])[0])
    assert str(task.key) == "cpu-zero3(current) train"
    assert task.words == ["HF_TOKEN=${HF_TOKEN}", "bash", "train.sh", "a: #b", "--hub_token", "${HUB_TOKEN}"]
    before = (team.folder / "matrix.yaml").read_text()
    assert "script: trl sft" in team.run("init", "--", "trl", "sft").out
    assert (team.folder / "matrix.yaml").read_text() == before


PROJECT = """
    [project]
    name = "tuner"
    dependencies = ["transformers"]
    [project.scripts]
    tuner-cli = "tuner:main"
"""


def test_a_project_with_a_program_gets_proposals_and_no_guess(work):
    work.write("pyproject.toml", PROJECT)
    work.write("requirements/awq.txt", "deepspeed==0.9")
    work.write("requirements/deepspeed.txt", "deepspeed>=0.10")
    work.write("scripts/bench_llama.py", SCRIPTS["trainer"][0])
    work.write("README.md", "```\nFORCE=1 tuner-cli train \\\n  sft.yaml\ntuner-cli chat\n```")
    out = " ".join(work.run("init").out.split())
    assert "no training that it can be sure of" in out and "`FORCE=1 tuner-cli train sft.yaml`" in out
    assert "It installs pyproject.toml, requirements/deepspeed.txt." in out
    assert list(work.project.default_workloads) == ["mlp"]


def test_the_extra_that_has_deepspeed_is_taken(work):
    work.write("pyproject.toml", PROJECT + '    [project.optional-dependencies]\n    deepspeed = ["deepspeed"]')
    assert "It installs pyproject.toml[deepspeed]." in work.run("init").out


def test_it_proposes_placeholders_for_the_scripts_own_options(team):
    options = "parser.add_argument('--bs', type=int, default=8)\nparser.add_argument('--grad-accum', default=4)"
    team.write("train.py", START.format(options, "'conf/ds.json'"))
    assert "--bs {micro_batch=8} --grad-accum {accumulation=4}" in " ".join(team.run("init").out.split())
