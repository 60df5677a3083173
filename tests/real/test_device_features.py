"""What the features suite must see of a device's ways."""

import pytest

from tests.support.features import only
from tests.support.stand_in import on_the_stand_in
from tests.support.workspace import shipped_stack

pytestmark = pytest.mark.real


def causes(work):
    return {row["cause"] for row in work.csv("features.csv")} - {""}


def test_adagrad_gives_no_false_cause_on_a_device(real):
    on_the_stand_in(real, {"mlp": {}}, features={"only": only("stage=0 stage=2 optimizer=adagrad"), "ranks": 1})
    real.run("run", "hpu-features")
    assert real.row("features.csv", case="stage=0 optimizer=adagrad")["status"] == "passed"


def test_fp16_is_tried_on_any_cpu(real):
    real.matrix({"one": shipped_stack("torch2.13")}, features={"only": only("stage=0 stage=2 dtype=fp16"), "ranks": 1})
    real.run("run", "cpu-features", expect=1)
    assert causes(real) == {"stage=0 dtype=fp16"}
    assert real.row("features.csv", case="stage=2 dtype=fp16")["status"] == "passed"
