"""`parity` on a hand-written loop and on modules, with planted faults."""

import json
import os
import re

import pytest

from tests.support.index import wheel
from tests.support.parity import axes_of, first_difference, splittable, statuses
from tests.support.scripts import NO_SLOW_CHECKS, STACKS, loop, scripts, two_sides
from tests.support.stand_in import on_the_stand_in

pytestmark = pytest.mark.real
SPLITS = ["accumulation", "ranks"]


def parity(real, *words, expect=0, **options):
    return real.run("parity", "--json", *words, expect=expect, **options).json


def test_a_right_loop_passes_and_a_mean_of_means_fails_only_its_axis(real):
    workloads = {"right": splittable(restarts=True), "wrong": splittable("--mean", "batch", parity=SPLITS)}
    scripts(real, workloads, stages=[3])
    answer = parity(real, expect=1)
    assert statuses(answer, "right") == dict.fromkeys(["stage", *SPLITS, "restart"], "passed")
    assert statuses(answer, "wrong") == {"accumulation": "failed", "ranks": "passed"}
    assert first_difference(answer, "accumulation", "wrong") == ("loss", "")
    said = axes_of(answer, "wrong")["accumulation"]["detail"]
    assert re.match(r"With accumulation 2 your gradient differs by \d+% from the same samples in one batch", said)
    for words in ("outputs agree, and the loss doesn't", "Your run is the odd one out", "weights are affected"):
        assert words in said
    assert "ZeRO stage of 2 was set to 3" in answer["rows"][0]["note"]
    assert {"compile", "device"} <= {each["check"] for each in answer["not_checked"]}
    table = [
        (row["workload"], row["axis"], row["status"], row["detail"], json.loads(row["first_difference"] or "null"))
        for row in real.csv("parity.csv")
    ]
    names = ("workload", "axis", "status", "detail", "first_difference")
    assert table == [tuple(each[name] for name in names) for each in answer["axes"]]


@pytest.mark.full
def test_each_planted_fault_fails_its_own_axis(real):
    workloads = {
        "ranks": splittable("--mean", "rank", parity=SPLITS),
        "restart": splittable("--forgetful", restarts=True, parity="restart", ranks=1),
        "crash": {
            **splittable(restarts=True, parity="restart", ranks=1),
            "restart": "--resume {output} --layer Missing",
        },
        "compile": splittable("--compile", "wrong", parity="compile", ranks=1),
        "mixing": splittable("--layer", "Softmax(dim=0)", parity="accumulation", ranks=1),
    }
    scripts(real, workloads)
    answer = parity(real, expect=1)
    assert statuses(answer, "ranks") == {"accumulation": "passed", "ranks": "failed"}
    assert first_difference(answer, "restart", "restart") == ("data", "0")
    assert "the script fails" in axes_of(answer, "crash")["restart"]["detail"]
    assert statuses(answer, "crash") == {"restart": "failed"}
    assert first_difference(answer, "compile", "compile") == ("forward", "act")
    assert first_difference(answer, "accumulation", "mixing") == ("forward", "layer")
    assert "may be intended" in axes_of(answer, "mixing")["accumulation"]["detail"]


@pytest.mark.full
def test_what_depends_on_the_split_by_design_or_by_chance_is_no_fault(real):
    workloads = {
        "norm": splittable("--layer", "BatchNorm1d(12)", parity=SPLITS),
        "dropout": splittable("--layer", "Dropout(0.2)", "--dtype", "bfloat16", parity=["stage", *SPLITS]),
        "fp16": splittable("--dtype", "float16", parity=SPLITS, steps=8),
        "sharded": splittable("--sharded", parity="stage", stages=[3]),
        "compiled": splittable("--compile", "inductor", "--layer", "Dropout(0.2)", parity="compile", ranks=1),
    }
    scripts(real, {name: {"stages": [2], **each} for name, each in workloads.items()}, stages=[2, 3])
    answer = parity(real)
    others = {(each["workload"], each["status"]) for each in answer["axes"] if each["status"] != "passed"}
    assert others == {("norm", "warning")}
    assert "batch norm" in axes_of(answer, "norm")["accumulation"]["detail"]
    assert "without dropout" in axes_of(answer, "dropout")["ranks"]["detail"]


@pytest.mark.full
def test_batch_norm_does_not_hide_a_fault_beside_it(real):
    scripts(real, {"it": splittable("--layer", "BatchNorm1d(12)", "--mean", "batch")}, ranks=1)
    assert first_difference(parity(real, "--only=accumulation", expect=1), "accumulation") == ("loss", "")


@pytest.mark.full
def test_a_script_whose_samples_cannot_be_moved_cannot_tell_unless_those_axes_are_left_out(real):
    scripts(real, {"own-data": loop(checks=NO_SLOW_CHECKS)})
    answer = parity(real, expect=3)
    assert statuses(answer) == {"stage": "passed", "precision": "passed", **dict.fromkeys(SPLITS, "error")}
    assert all("{micro_batch}" in axes_of(answer)[axis]["detail"] for axis in SPLITS)
    parity(real, "--only=stage", "--resume")
    assert parity(real, "--only=stage,device", "--resume", expect=3)["cause"] == "does not apply"


@pytest.mark.full
def test_a_fault_of_zero_2_alone_fails_there_and_is_not_held_against_zero_3(real):
    """This release loses the accumulated gradient at ZeRO-2."""
    two_sides(real, {"it": splittable()}, {"faulty": ["torch==2.8.0", "deepspeed==0.18.2"]}, stages=[3], ranks=1)
    parity(real, "--only=stage")
    assert statuses(parity(real, "--only=stage", "--stage=2", expect=1)) == {"stage": "failed"}


@pytest.mark.full
def test_a_wrong_kernel_fails_the_device_axis_in_its_module(real):
    plant = (
        "kernels = torch.library.Library('aten', 'IMPL'); "
        "kernels.impl('gelu', lambda x, approximate='none': x * x.sigmoid(), 'HPU')"
    )
    workloads = {"right": splittable(), "wrong": splittable("--before", plant), "mlp": {}}
    on_the_stand_in(real, workloads, ranks=1, parity="device")
    answer = parity(real, expect=1)
    assert statuses(answer, "right") == statuses(answer, "mlp") == {"device": "passed"}
    assert first_difference(answer, "device", "wrong") == ("forward", "act")


@pytest.mark.full
def test_a_module_runs_as_a_session(real):
    real.matrix({"one": STACKS["torch2.13"]}, stages=[3], ranks=2, parity=True, backend="aot_eager")
    real.nox("-s", "cpu-parity(one)")
    found = {row["axis"]: row["status"] for row in real.csv("parity.csv") if row["status"] != "skipped"}
    assert found == dict.fromkeys(["stage", "ranks", "precision", "compile"], "passed")
    real.run("accept")
    real.run("check")


@pytest.mark.full
def test_it_runs_in_the_python_on_path_at_the_scripts_own_stage(real):
    scripts(real, {"it": splittable()})
    python = real.run("shell", "torch2.13", "--", "python", "-c", "import sys; print(sys.executable)").out.strip()
    (real.folder / "matrix.yaml").unlink()
    path = {"PATH": f"{os.path.dirname(python)}:{os.environ['PATH']}"}
    command = ["splittable.py", "--stage=1", "--micro={micro_batch=3}", "--accumulation={accumulation}"]
    answer = parity(real, "--ranks=1", "--steps=4", "--", *command, env=path)
    assert statuses(answer) == {"stage": "passed", "accumulation": "passed"}
    assert axes_of(answer)["stage"]["detail"].startswith("At ZeRO-1 it is the same training as the same run at ZeRO-0")


def knob(real, **sides):
    """Stacks that differ in what the script does, as releases of a library would."""
    stacks = {name: {"install": STACKS["torch2.13"], "env": {"CODE": code}} for name, code in sides.items()}
    two_sides(real, {"it": splittable("--before", "exec(os.environ['CODE'])")}, stacks, ranks=1)


@pytest.mark.full
def test_an_axis_says_which_side_of_an_upgrade_is_right_and_excuses_nothing_else(real):
    knob(real, faulty="options.mean = 'batch'", right="pass", other="torch.Tensor.roll = lambda x, *_: x.flip(1)")

    def upgrade(old, new, expect):
        found = real.run("upgrade", old, new, "--no-search", "--json", expect=expect).json["findings"]
        return " ".join(f"{each['level']}: {each['text']}" for each in found)

    assert "gain: as OLD fails the axis `accumulation` and NEW doesn't, loss differs" in upgrade("faulty", "right", 0)
    assert "OLD is correct: NEW fails the axis `accumulation`" in upgrade("right", "faulty", 1)
    assert re.search("no-go: where both run without .* loss differs", upgrade("faulty", "other", 1))


@pytest.mark.full
def test_bisect_names_the_release_that_fails_an_axis(real):
    (real.folder / "wheels").mkdir()
    for version, mean in (("1", "step"), ("2", "step"), ("3", "batch"), ("4", "batch")):
        file, data = wheel("zeromatrix-test-mean", version, code=f"MEAN = {mean!r}", module="lib")
        (real.folder / "wheels" / file).write_bytes(data)
    real.write("own.txt", "--find-links wheels\nzeromatrix-test-mean==1")
    workload = splittable("--before", "import lib; options.mean = lib.MEAN", parity="accumulation")
    two_sides(real, {"it": workload}, {"one": [*STACKS["torch2.13"], "own.txt"]})
    answer = real.run("bisect", "cpu-parity(one)", "zeromatrix-test-mean", "1", "4", "--json").json
    assert (answer["last_good"], answer["first_bad"]) == ("2", "3")
