"""`upgrade` on real torch and DeepSpeed, where NEW makes one known change to a loop."""

import json
import re

import numpy as np
import pytest

from tests.support.scripts import NO_SLOW_CHECKS, STACKS, by_workload, scripts, two_sides

pytestmark = pytest.mark.real
full = pytest.mark.full
CONFIG = {
    "train_micro_batch_size_per_gpu": 8,
    "gradient_accumulation_steps": 2,
    "zero_optimization": {"reduce_bucket_size": 5000, "stage3_param_persistence_threshold": 100},
}
SIDES = {side: {"install": STACKS["torch2.13"], "env": {"SIDE": side}} for side in ("old", "new")}
RESTART = {"restart": "--resume {output}", "checks": {"resume": True}}


def changing(changes, **keys):
    return {"script": f"changing.py {{ds_config}} {changes}", "ds_config": CONFIG, **keys}


def upgrade(real, workloads, *options, stacks=SIDES, expect=1, **top):
    two_sides(real, workloads, stacks, **{"ranks": 1, "checks": NO_SLOW_CHECKS, **top})
    return real.run("upgrade", "old", "new", "--no-search", "--json", *options, expect=expect).json


@pytest.mark.parametrize(
    "answers",
    [
        {
            "drawn": ("go",),
            "schedule": ("no-go", "schedule", ""),
            "layer": ("no-go", "forward", "bend"),
            "early": ("no-go", "length", ""),
            "old-crashes": ("could-not-tell",),
        },
        pytest.param(
            {
                "none": ("go",),
                "unseeded": ("go",),
                "decay": ("no-go", "settings", "weight_decay"),
                "rate": ("no-go", "settings", "lr"),
                "tenfold": ("no-go", "settings", "lr"),
                "beta2": ("no-go", "settings", "betas"),
                "mask": ("no-go", "loss", ""),
                "labels": ("no-go", "loss", ""),
                "shuffled": ("could-not-tell",),
                "initialisation": ("no-go", "start", "mix.weight"),
                "loaded": ("no-go", "start", "words.weight"),
                "dropout-draws": ("go",),
                "dropout-rate": ("no-go", "settings", "dropout"),
                "dropout-skipped": ("no-go", "settings", "dropout"),
            },
            marks=full,
        ),
    ],
    ids=["some", "more"],
)
def test_each_change_gets_its_verdict_and_its_kind(real, answers):
    answer = upgrade(real, {name: changing(name) for name in answers})
    assert by_workload(answer) == answers
    assert "ended after step 4 of an unknown number" in json.dumps(answer["not_checked"])


def test_a_script_is_restarted_by_its_own_arguments(real):
    workloads = {
        "right": changing("--save {output}", **RESTART),
        "own-folder": changing("--save out", **{**RESTART, "restart": "--resume out"}),
        "forgetful": changing("forgetful --save {output}", **RESTART),
    }
    answer = upgrade(real, workloads)
    verdicts = by_workload(answer)
    assert (verdicts["right"], verdicts["own-folder"], verdicts["forgetful"][0]) == (("go",), ("go",), "no-go")
    assert answer["parts"]["training"] == "go" and not (real.folder / "out").exists()


@full
def test_on_two_ranks_sharded_weights_are_handed_over_and_a_restart_must_keep_its_place(real):
    workloads = {
        "drawn": changing("drawn sharded --save {output}", **RESTART),
        "rewound": changing("rewound --save {output}", **RESTART),
        "never-saves": changing("", **RESTART),
    }
    verdicts = by_workload(upgrade(real, workloads, ranks=2, stages=[3]))
    assert verdicts == {"drawn": ("go",), "rewound": ("no-go", "data", "0"), "never-saves": ("could-not-tell",)}


@full
def test_a_fix_does_not_excuse_a_tenfold_rate(real):
    stacks = {
        side: {"install": ["torch==2.13.0", f"deepspeed=={version}"], "env": {"SIDE": side}}
        for side, version in (("old", "0.18.2"), ("new", "0.18.4"))
    }
    answer = upgrade(real, {name: changing(name) for name in ("none", "tenfold", "mask", "loaded")}, stacks=stacks)
    assert {row["old"]["status"] for row in answer["rows"]} == {"failed"}
    assert {name: found[:2] for name, found in by_workload(answer).items()} == {
        "none": ("go",),
        "tenfold": ("no-go", "settings"),
        "mask": ("no-go", "loss"),
        "loaded": ("no-go", "start"),
    }


@full
def test_a_fix_of_the_scheduler_excuses_the_schedule_and_nothing_else(real):
    real.write(
        "warm.py",
        """
        import os, sys, deepspeed, torch
        torch.manual_seed(0)
        model, decay = torch.nn.Linear(9, 9), 0.1 * (sys.argv[2] == os.environ["SIDE"])
        groups = [{"params": [model.weight], "lr": 0.01}, {"params": [model.bias], "lr": 0.002}]
        optimizer = torch.optim.AdamW(groups, weight_decay=decay)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=sys.argv[1])[0]
        while True:
            engine.backward(engine(torch.randn(8, 9)).square().mean())
            engine.step()
        """,
    )
    scheduler = {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 2, "total_num_steps": 50}}
    config = {**CONFIG, "gradient_clipping": 0.0, "scheduler": scheduler}
    workloads = {name: {"script": f"warm.py {{ds_config}} {name}", "ds_config": config} for name in ("none", "new")}
    stacks = {
        side: {"install": ["torch==2.13.0", f"deepspeed=={version}"], "env": {"SIDE": side}}
        for side, version in (("old", "0.18.4"), ("new", "0.20.3"))
    }
    answer = upgrade(real, workloads, stacks=stacks, checks={"export": False, "resume": False})
    assert "the scheduler gives a wrong learning rate" in answer["rows"][0]["old"]["error"]
    assert by_workload(answer) == {"none": ("go",), "new": ("no-go", "settings", "weight_decay")}


@full
def test_the_trace_is_the_same_whatever_the_stage_and_the_ranks(real):
    real.write(
        "chunked.py",
        """
        import os, sys, deepspeed, torch
        model = torch.nn.Sequential(torch.nn.Embedding(900, 11), torch.nn.Linear(11, 701))
        for weight in model.parameters():
            weight.data = torch.randn(weight.shape, generator=torch.Generator().manual_seed(1))
        ranks, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
        optimizer = torch.optim.AdamW(model.parameters())
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=sys.argv[1])[0]
        for step in range(99):
            tokens = torch.randint(900, (8, 6), generator=torch.Generator().manual_seed(step))
            engine.backward(engine(tokens.chunk(ranks)[rank]).square().mean())
            engine.step()
        """,
    )
    workload = {"script": "chunked.py {ds_config}", "ds_config": {**CONFIG, "gradient_accumulation_steps": 1}}
    stacks = {name: {"install": STACKS["torch2.13"], "ranks": ranks} for name, ranks in (("one", 1), ("two", 2))}
    two_sides(real, {"split": workload}, stacks, stages=[0, 2, 3], checks=NO_SLOW_CHECKS)
    real.run("run", "cpu-zero0(one)", "cpu-zero2(two)", "cpu-zero3(two)")
    for other in ("cpu-zero2(two)", "cpu-zero3(two)"):
        done = real.run("compare", "cpu-zero0(one)", other, "--json")
        assert not re.search("input|starts", json.dumps(done.json["findings"]))


@full
def test_the_trace_of_a_thousand_tensors_is_small(real):
    real.write(
        "many.py",
        """
        import sys, deepspeed, torch
        model = torch.nn.Sequential(*(torch.nn.LayerNorm(64) for _ in range(500)))
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) ** -0.5)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=sys.argv[1])[0]
        while True:
            engine.backward((engine(torch.randn(8, 64)) * torch.randn(8, 64)).mean())
            engine.step()
        """,
    )
    scripts(real, {"many": {"script": "many.py {ds_config}", "ds_config": CONFIG}}, steps=8, checks=NO_SLOW_CHECKS)
    real.run("run")
    (trace,) = real.results.glob("runs/*/trace-many.npz")
    with np.load(trace) as arrays:
        assert arrays["0/update"].shape[:2] == (8, 1000) and arrays["0/schedule"][0, -1, 0] == 100_000
    assert trace.stat().st_size < 10e6
