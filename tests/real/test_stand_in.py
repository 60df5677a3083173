"""Rows on the stand-in accelerator, which holds its tensors apart from the host's as a real one does."""

import pytest

from tests.support.scripts import assert_far_below_the_limits, checks, loop, trainer
from tests.support.stand_in import bare, on_the_stand_in

pytestmark = pytest.mark.real
FP16 = {"bf16": {"enabled": False}, "fp16": {"enabled": True, "initial_scale_power": 8}}
OFFLOAD = {"offload_optimizer": {"device": "cpu", "pin_memory": True}}
OWN_OPTIMIZER = {"zero_force_ds_cpu_optimizer": False}


def assert_all_checked(work):
    assert {(row["status"], row["device"]) for row in work.csv()} == {("passed", "hpu")}
    reasons = {row["detail"] for row in work.csv("checks.csv") if row["status"] != "passed"}
    assert reasons <= {"one rank only", "zero_to_fp32 is not made for checkpoints of stage 0"}
    assert_far_below_the_limits(work)


def test_the_stand_in_is_as_strict_as_a_device(real):
    on_the_stand_in(real, {"mlp": {}})
    real.write(
        "strict.py",
        """
        import habana_frameworks.torch, torch
        from unittest import TestCase
        refuses, hpu = TestCase().assertRaisesRegex, torch.hpu
        here, host = torch.ones(1000, device="hpu"), torch.ones(1000)
        with refuses(RuntimeError, "at least two devices"):
            here + host
        with refuses(RuntimeError, "indices should be"):
            host[here.long()]
        with refuses(RuntimeError, "device type for generator"):
            here.normal_(generator=torch.Generator())
        torch.distributed.init_process_group("hccl")
        torch.distributed.all_reduce(here)
        with refuses(RuntimeError, "No backend type associated with device type cpu"):
            torch.distributed.all_reduce(host)

        held = hpu.memory_allocated()
        hpu.reset_peak_memory_stats()
        here * 2
        assert (hpu.memory_allocated(), hpu.max_memory_allocated()) == (held, held + 4000)
        hpu.capacity.value = held + 3999
        with refuses(torch.OutOfMemoryError, "out of memory"):
            here * 2
        hpu.capacity.value *= 100

        before = hpu.waits.value
        (here * torch.tensor(2.0))[torch.tensor([1])].sum()
        assert hpu.waits.value == before
        here.sum().item(), here.cpu(), here.tolist(), bool(here[0]), here.nonzero(), hpu.synchronize()
        assert hpu.waits.value == before + 6

        torch.manual_seed(1)
        state, drawn = torch.get_rng_state(), torch.rand(9, device="hpu").tolist()
        assert torch.equal(state, torch.get_rng_state()) and drawn != torch.rand(9).tolist()
        torch.manual_seed(1)
        assert drawn == torch.rand(9, device="hpu").tolist() != torch.rand(9, device="hpu").tolist()
        with torch.autocast("hpu", torch.bfloat16):
            assert (here[None] @ here[:, None]).dtype == torch.bfloat16

        planted = torch.library.Library("aten", "IMPL")
        planted.impl("tanh", lambda tensor: tensor * 7, "HPU")
        print(here.tanh()[0].item(), round(host.tanh()[0].item(), 2))
        """,
    )
    assert bare(real, "strict.py").splitlines()[-1] == "7.0 0.76"


def test_a_compiled_module_trains_on_two_ranks(real):
    on_the_stand_in(real, {"mlp": {}}, stages=[3], ranks=2, backend="hpu_backend")
    real.run("run")
    assert_all_checked(real)
    assert int(real.row()["graphs"]) > 0


def test_scripts_train_at_each_stage_in_bf16_and_fp16_and_with_offload(real):
    workloads = {
        "plain": loop(stages=[0], config={"bf16": {"enabled": False}}),
        "half": loop(stages=[1], config=FP16),
        "offload": loop(stages=[2], config=OWN_OPTIMIZER, zero=OFFLOAD),
    }
    on_the_stand_in(real, workloads, stages=[0, 1, 2], ranks=1)
    real.run("run")
    assert_all_checked(real)
    assert real.row(workload="half")["dtype"] == "fp16"


def test_trainer_trains(real):
    on_the_stand_in(real, {"trainer": trainer()}, "new", stages=[3], ranks=1)
    real.run("run")
    assert_all_checked(real)
    assert "on a CPU" not in real.row()["note"]


@pytest.mark.full
def test_every_stage_trains_on_two_ranks(real):
    parameters = {**OFFLOAD, "offload_param": {"device": "cpu", "pin_memory": True}}
    workloads = {
        "transformer": {"stages": [0, 2]},
        "mlp": {"dtype": "fp16", "stages": [1, 3]},
        "half": loop(stages=[2, 3], config=FP16),
        "offload": loop(stages=[3], config=OWN_OPTIMIZER, zero=parameters),
        "lora": trainer("--lora", stages=[2, 3]),
    }
    on_the_stand_in(real, workloads, "new", stages=[0, 1, 2, 3], ranks=2)
    real.run("run")
    assert {(row["status"], row["device"]) for row in real.csv()} == {("passed", "hpu")}
    assert checks(real, workload="offload")["resume"]["status"] == "passed"


@pytest.mark.full
def test_torchs_engines(real):
    on_the_stand_in(real, {"mlp": {}}, stages=["ddp", "fsdp2"], ranks=2)
    real.run("run")
    assert [(row["status"], row["device"], row["not_checked"]) for row in real.csv()] == [
        ("passed", "hpu", ""),
        ("passed", "hpu", "replicas"),
    ]
    assert_far_below_the_limits(real)
