"""The limit of `gradients` follows from rounding, so that lost micro-steps show in a long sum over many ranks."""

import pytest

from tests.support.scripts import checks, loop, scripts

pytestmark = pytest.mark.real
ONLY_THE_AUDIT = dict.fromkeys(("settings", "export", "resume"), False)
FP16 = {"bf16": {"enabled": False}, "fp16": {"enabled": True, "initial_scale_power": 7}}


def summing(micro_steps, lost=0, **config):
    """At ZeRO-1 the running sum is each weight's own `grad`."""
    losing = f"if engine.micro_steps % {micro_steps} == {lost - 1}: model.zero_grad()"
    config["gradient_accumulation_steps"] = micro_steps
    return loop("--each-step", losing, config=config, checks=ONLY_THE_AUDIT)


@pytest.mark.parametrize("ranks", [2, pytest.param(8, marks=pytest.mark.full)])
def test_lost_micro_steps_fail_and_a_right_sum_is_far_below_its_limit(real, ranks):
    workloads = {f"lost{lost}": summing(32, lost) for lost in (0, 1, 4)}
    scripts(real, workloads, stages=[1], ranks=ranks, steps=2)
    real.run("run", expect=1)
    right, *wrong = (checks(real, workload=name)["gradients"] for name in workloads)
    assert right["status"] == "passed" and 3 * float(right["figure"]) < float(right["limit"]) < 0.06
    assert [each["status"] for each in wrong] == ["failed"] * 2
    assert "gathers, which can race on a CPU, were put in order" in real.row(workload="lost0")["note"]


@pytest.mark.full
def test_long_accumulation_is_no_false_alarm(real):
    scripts(real, {"bf16": summing(256), "fp16": summing(256, **FP16)}, stages=[1, 2, 3], ranks=2, steps=2)
    real.run("run")
    judged = [row for row in real.csv("checks.csv") if row["check"] == "gradients"]
    assert [row["status"] for row in judged] == ["passed"] * 6
    assert all(3 * float(row["figure"]) < float(row["limit"]) for row in judged)
