import json

import pytest

from zeromatrix.base.errors import UsageError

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
        (b'{\n"a": 1,\n}', r"ds.json:\d: not valid JSON"),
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
