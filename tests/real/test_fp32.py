"""Every framework and engine can be made to train in fp32."""

import json

import pytest

from tests.support.parity import axes_of, splittable
from tests.support.scripts import NO_SLOW_CHECKS, STACKS, TRAINER_CONFIG, fine_tune, two_sides

pytestmark = [pytest.mark.real, pytest.mark.full]
# These models are too small to be noisy, so the command is told to tolerate no noise at all.
INTOLERANT = """
from zeromatrix.experiments import comparing
comparing.MOST_TOLERANCE_IN_16_BITS = -1
import zeromatrix.__main__
"""
TRAINER = fine_tune("--bf16")["script"]
WORKLOADS = {
    "deepspeed-bf16": (splittable("--dtype", "bfloat16", "--sharded"), 3, STACKS["torch2.13"]),
    "deepspeed-fp16": (splittable("--dtype", "float16"), 2, STACKS["torch2.13"]),
    "module": ({"dtype": "bf16"}, 2, STACKS["torch2.13"]),
    "trainer-deepspeed": ({"script": f"torchrun {TRAINER.replace('{ds_config}', 'own.json')}"}, 3, STACKS["new"]),
    "trainer-fsdp2": ({"script": TRAINER.replace("--deepspeed {ds_config}", "")}, "fsdp2", STACKS["new"]),
    "lightning": ({"script": "lit.py --precision bf16-mixed"}, 2, [*STACKS["torch2.13"], "lightning==2.6.6"]),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_pair_in_16_bits_is_repeated_in_fp32(real, name):
    workload, stage, stack = WORKLOADS[name]
    real.write("intolerant.py", INTOLERANT)
    real.write("own.json", json.dumps({**TRAINER_CONFIG, "bf16": {"enabled": True}, "zero_optimization": {"stage": 3}}))
    workloads = {"mlp" if name == "module" else "it": workload}
    two_sides(real, workloads, {"one": stack}, stages=[stage], ranks=1, checks=NO_SLOW_CHECKS)
    answer = real.run("parity", "--only=stage", "--json", module="intolerant").json
    assert "repeated in fp32" in axes_of(answer)["stage"]["detail"]
    assert answer["rows"][0]["dtype"] != "fp32"
    stored = [row for run in real.runs() for row in real.csv(run / "rows.csv")]
    assert [row["dtype"] for row in stored if row["stack"] == "one+fp32"] == ["fp32"]
    assert "a fault that exists only in 16 bits" in [limit["check"] for limit in answer["not_checked"]]
