"""What the audit of a step must get right on a device."""

import pytest

from tests.support.scripts import checks
from tests.support.stand_in import added_waits, memory, on_the_stand_in, wide

pytestmark = pytest.mark.real
MIB = 1 << 20


def test_an_early_spike_does_not_hide_a_later_rise(real):
    spikes = f"torch.empty({{0: 64, 2: 16}}.get(engine.global_steps, 0) * {MIB}, dtype=torch.uint8, device='hpu')"
    on_the_stand_in(real, {"spikes": wide("--each-step", spikes, only=[])}, ranks=1)
    real.run("run")
    assert [float(step["memory_mb"]) // 8 * 8 for step in real.csv("steps.csv")] == [64, 0, 16, 0]
    assert int(real.row()["peak_memory_mb"]) == 64


def test_garbage_that_python_would_collect_does_not_fill_the_device(real):
    cycle = (
        f"cycle = [torch.empty({MIB}, dtype=torch.uint8, device='hpu')]; cycle.append(cycle); del cycle; "
        "[[] for _ in range(2000)]"
    )
    workload = wide("--each-step", cycle, only=[], config={"gradient_accumulation_steps": 32}, env=memory(8 * MIB))
    on_the_stand_in(real, {"cycles": workload}, ranks=1, steps=3)
    real.run("run")
    assert checks(real)["leak"]["status"] == "passed"


def test_fused_adam_passes_at_stage_0_in_fp32(real):
    config = {"bf16": {"enabled": False}, "optimizer": {"type": "AdamW", "params": {"lr": 1e-3}}}
    on_the_stand_in(real, {"fused": wide(only=["resume"], config=config)}, stages=[0], ranks=1)
    real.run("run")
    assert checks(real)["update"]["status"] == checks(real)["resume"]["status"] == "passed"


def test_every_check_passes_under_a_default_device(real):
    real.write(
        "default.py",
        """
        import torch
        torch.set_default_device("hpu")

        class Model(torch.nn.Linear):
            def forward(self, batch):
                return super().forward(batch + torch.arange(16).to(batch.dtype) / 16)

        model, batch = lambda: Model(16, 16), lambda: torch.randn(8, 16)
        """,
    )
    script = wide("--before", "torch.set_default_device('hpu'); torch.device('hpu').__enter__()")
    on_the_stand_in(real, {"script": script, "module": {"module": "default.py"}}, ranks=1)
    real.run("run")
    assert {row["check"] for row in real.csv("checks.csv") if row["status"] != "passed"} == {"replicas"}


def test_the_audit_adds_at_most_ten_waits_to_a_step(real):
    assert 0 < added_waits(real, tensors=60, stage=2) <= 10
