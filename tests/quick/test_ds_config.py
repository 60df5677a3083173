import json

import pytest

from zeromatrix.base.errors import UsageError
from zeromatrix.cells.definition import Definitions
from zeromatrix.ci.jobs import own_files
from zeromatrix.matrix.ds_config import whole_numbers

OWN = {
    "train_batch_size": "auto",
    "gradient_accumulation_steps": "auto",
    "fp16": {"enabled": "auto", "loss_scale": 0},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "overlap_comm": True},
}


def training(work, data, **workload):
    (work.folder / "ds.json").write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    work.matrix({"one": ["a"]}, workloads={"mlp": {"ds_config": "ds.json", **workload}})
    return work.project.tasks(work.project.sessions[0])[0]


def test_the_cell_sets_the_stage_and_fills_in_auto(work):
    assert training(work, OWN).ds_config == {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "bf16": {"enabled": True},
        "fp16": {"enabled": False, "loss_scale": 0},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
        "zero_optimization": {"stage": 2, "overlap_comm": True},
    }


@pytest.mark.parametrize(
    ("own", "dtype"), [({"fp16": {"enabled": True}}, "fp16"), ({"bf16": {"enabled": False}}, "fp32"), ({}, "bf16")]
)
def test_the_config_gives_the_dtype(work, own, dtype):
    assert training(work, own).dtype == dtype


def test_saved_on_windows_and_in_other_case(work):
    text = json.dumps(OWN, indent=1).replace("\n", "\r\n").replace("auto", "Auto").replace("fp16", "FP16")
    assert training(work, text.encode("utf-8-sig")).ds_config == training(work, OWN).ds_config


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"zero_optimization": {"sub_group_size": "auto"}}, 'zero_optimization.sub_group_size is "auto"'),
        (b'{\n"a": [1,\n}', r"ds.json:3: not valid JSON or Hjson"),
        (b'{"a": 1 /* never closed', "not valid JSON or Hjson"),
        (b'{\n"wall_clock_breakdown": False,\n}', "would read wall_clock_breakdown as the text 'False,'"),
        (b"", "must hold one JSON object"),
        (b'{"a": 1e999}', "a number is too long"),
        (b'{"a": 1, "a": 2}', "duplicate key 'a'"),
        ({"zero_optimization": {"Overlap_Comm": True}}, "did you mean 'overlap_comm'"),
        ({"bf16": True}, "bf16 must be an object"),
        ({"bf16": {"enabled": "false"}}, "must be true, false"),
        ({"fp16": {"enabled": True}}, "contradicts ds.json"),
        (b"[" * 100_000, "limit of 32"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refused_by_name(work, data, cause):
    with pytest.raises(UsageError, match=cause):
        training(work, data, dtype="bf16")


@pytest.mark.parametrize(
    ("own", "ranks", "accumulation"),
    [
        ({}, 1, 8),
        ({}, 2, 4),
        ({}, 3, 3),
        ({"gradient_accumulation_steps": "auto"}, 2, 4),
        ({"gradient_accumulation_steps": 2}, 1, 2),
    ],
)
def test_the_whole_batch_keeps_the_accumulation_that_it_implies(work, own, ranks, accumulation):
    config = training(work, {"train_batch_size": 32, "train_micro_batch_size_per_gpu": 4, **own}, ranks=ranks).ds_config
    assert config["gradient_accumulation_steps"] == accumulation and "train_batch_size" not in config


def definition(work, task):
    return Definitions(work.project).of(task)


def test_comments_and_trailing_commas_change_nothing(work):
    clean = {"gradient_clipping": 1.0, "zero_optimization": {"reduce_bucket_size": 5e8}, "bf16": {"enabled": True}}
    typed = b"""{
        // as at the last release
        "gradient_clipping": 1.0,  # like Trainer
        zero_optimization: {reduce_bucket_size: 5e8,},
        /* "fp16": {"enabled": true}, */
        'bf16': {"enabled": true},
    }"""
    assert definition(work, training(work, typed)) == definition(work, training(work, clean))
    assert json.dumps(training(work, typed).ds_config["gradient_clipping"]) == "1.0"


@pytest.mark.parametrize("indent", [None, 1])
def test_numbers_that_are_not_finite_on_one_line_and_on_several(work, indent):
    config = {"steps_per_print": float("inf"), "note": "NaN, or Infinity}", "gradient_clipping": 1.0}
    assert training(work, json.dumps(config, indent=indent).encode()).ds_config.items() >= config.items()
    with pytest.raises(UsageError, match=r"optimizer\.params\.lr is NaN"):
        training(work, json.dumps({"optimizer": {"params": {"lr": float("nan")}}, **config}, indent=indent).encode())


def test_a_module_gets_whole_numbers_as_deepspeed_would(work):
    text = b'{"train_batch_size": 1.6e1, "train_micro_batch_size_per_gpu": 4.0,\n"steps_per_print": Infinity\n}'
    config = whole_numbers(training(work, text).ds_config)
    assert (
        json.dumps([config[key] for key in ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")])
        == "[4, 4]"
    )
    assert config["steps_per_print"] == float("inf")


def test_auto_is_taken_wherever_trainer_or_accelerate_take_it(work):
    offload = {"device": "auto", "nvme_path": "auto"}
    zero = {"offload_optimizer": offload, "offload_param": offload, "stage3_gather_16bit_weights_on_model_save": "auto"}
    config = training(work, {"amp": {"enabled": "auto", "opt_level": "auto"}, "zero_optimization": zero}).ds_config
    assert config["amp"] == {"enabled": False}
    assert config["zero_optimization"] == {
        "stage": 2,
        "offload_optimizer": {"device": "none"},
        "offload_param": {"device": "none"},
        "stage3_gather_16bit_weights_on_model_save": False,
    }


ACCELERATE = """
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 8
mixed_precision: {precision}
deepspeed_config: {section}
"""


def accelerated(work, section, precision="bf16", more="", **workload):
    work.write("conf/accelerate.yaml", ACCELERATE.format(section=json.dumps(section), precision=precision) + more)
    work.write("train.py", "")
    work.matrix({"one": ["a"]}, workloads={"mlp": {"ds_config": "conf/accelerate.yaml", **workload}})
    return work.project.tasks(work.project.sessions[0])[0]


def test_an_accelerate_file_gives_the_config_that_accelerate_builds(work):
    section = {"zero_stage": 3, "gradient_accumulation_steps": 4, "offload_optimizer_device": "cpu"}
    assert accelerated(work, section | {"offload_param_device": "none"}, script="train.py").ds_config == {
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": 4,
        "gradient_clipping": "auto",
        "bf16": {"enabled": True},
        "zero_optimization": {
            "stage": 2,
            "stage3_gather_16bit_weights_on_model_save": False,
            "offload_optimizer": {"device": "cpu"},
        },
    }


@pytest.mark.parametrize(("precision", "dtype"), [("no", "fp32"), ("'no'", "fp32"), ("FP16", "fp16"), ("", "bf16")])
def test_its_mixed_precision_is_a_modules_dtype(work, precision, dtype):
    assert accelerated(work, {}, precision).dtype == dtype


def test_it_may_name_a_json_file_and_all_of_both_is_in_the_definition(work):
    def now(more=""):
        return accelerated(work, {"deepspeed_config_file": "ds.json"}, more=more, script="train.py")

    work.write("conf/ds.json", '{"bf16": {"enabled": "auto"}, "gradient_clipping": 0.5}')
    assert (now().ds_config["bf16"], now().ds_config["gradient_clipping"]) == ({"enabled": True}, 0.5)
    assert "conf/ds.json" in own_files(work.project, work.folder)
    first, compiled = definition(work, now()), now("dynamo_config: {dynamo_backend: INDUCTOR}")
    assert compiled.accelerates_own["ACCELERATE_DYNAMO_BACKEND"] == "INDUCTOR"
    second = definition(work, compiled)
    work.write("conf/ds.json", '{"bf16": {"enabled": "auto"}, "gradient_clipping": 0.7}')
    assert len({first, second, definition(work, now())}) == 3


@pytest.mark.parametrize(
    ("section", "precision", "cause"),
    [
        ({"deepspeed_config_file": "gone.json"}, "bf16", r"accelerate.yaml:5: .*no file 'gone.json'"),
        ({"gradient_accumulation_steps": "many"}, "bf16", "gradient_accumulation_steps: expected a whole number"),
        ({"offload_param_device": "disk"}, "bf16", "choose from none, cpu, nvme"),
        ({}, "fp8", r"accelerate.yaml:4: mixed_precision: 'fp8' is not valid"),
    ],
)
def test_an_accelerate_file_is_refused_with_its_line(work, section, precision, cause):
    with pytest.raises(UsageError, match=cause):
        accelerated(work, section, precision)


def test_an_accelerate_file_for_another_engine_is_refused(work):
    accelerated(work, {})
    work.write("conf/accelerate.yaml", "distributed_type: FSDP")
    assert "not 'FSDP'; for another engine, name it in `script`" in work.run("list", expect=2).err
