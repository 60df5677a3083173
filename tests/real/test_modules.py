"""What a module workload may do."""

import json

import pytest

from tests.support.models import module, plant
from tests.support.scripts import assert_far_below_the_limits
from tests.support.workspace import shipped_stack

pytestmark = pytest.mark.real
UNDER_INIT = "import deepspeed\nwith deepspeed.zero.Init():\n    return Model()"


@pytest.mark.parametrize("stage", [pytest.param(2, marks=pytest.mark.full), 3])
def test_zero_init_inside_model_on_two_ranks_without_compiling(real, stage):
    plant(real, module(model=UNDER_INIT), stages=[stage], ranks=2, backend="none", timeout=600)
    assert "compiled" not in real.run("run").out
    row = real.row()
    assert [row[name] for name in ("backend", "breaks", "graphs", "settled", "not_checked")] == ["none", "", "", "", ""]
    assert ("every weight is persistent" in row["note"]) == (stage == 3)
    assert_far_below_the_limits(real)
    real.run("accept")
    real.run("check")


def test_auto_sizes_follow_the_hidden_size_and_the_batch_gives_the_accumulation(real):
    top = "import types\nclass Sized(torch.nn.Module):\n    config = types.SimpleNamespace(hidden_size=16)"
    real.write("mine.py", module(top=top).replace("class Model(torch.nn.Module)", "class Model(Sized)"))
    zero = {"stage3_param_persistence_threshold": "auto"}
    real.write(
        "ds.json", json.dumps({"train_batch_size": 8, "train_micro_batch_size_per_gpu": 4, "zero_optimization": zero})
    )
    workloads = {"mine": {"module": "mine.py", "ds_config": "ds.json", "backend": "none"}}
    real.matrix({"torch2.13": shipped_stack("torch2.13")}, stages=[3], workloads=workloads)
    real.run("run")
    assert (real.row()["note"], real.row()["steps"], real.row()["optimizer_steps"]) == ("", "8", "4")


@pytest.mark.full
def test_rounded_buffers_are_named_and_fail_nothing(real):
    text = module(forward="x = x * self.rates.to(x.dtype)").replace(
        "super().__init__()", "super().__init__()\n        self.register_buffer('rates', torch.rand(16))"
    )
    plant(real, text, "ipex2.8", backend="none")
    real.run("run")
    assert real.row()["note"] == "this DeepSpeed rounds the model's fp32 buffers to bfloat16: rates"


ADAPTED = """
import deepspeed, torch

class Adapted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        with deepspeed.zero.Init():
            self.base = torch.nn.Linear(16, 16).requires_grad_(False)
        self.down, self.up = torch.nn.Linear(16, 4), torch.nn.Linear(4, 16)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x.to(self.down.weight.dtype))).to(x.dtype)

model = Adapted

def batch():
    return torch.randn(4, 16)
"""


@pytest.mark.full
def test_fp32_adapters_on_a_base_that_was_built_under_zero_init(real):
    plant(real, ADAPTED, stages=[3], ranks=2, backend="none", timeout=600)
    real.run("run")
    assert_far_below_the_limits(real)


@pytest.mark.full
def test_reordered_weights_are_no_fault(real):
    real.write("ds.json", json.dumps({"zero_optimization": {"round_robin_gradients": True}}))
    real.matrix(
        {"torch2.13": shipped_stack("torch2.13")},
        workloads={"transformer": {"ds_config": "ds.json"}},
        ranks=2,
        backend="none",
    )
    real.run("run")
    assert_far_below_the_limits(real)


@pytest.mark.full
def test_a_weight_of_no_size_is_no_obstacle(real):
    marked = "made = Model()\nmade.marker = torch.nn.Parameter(torch.empty(0))\nreturn made"
    plant(real, module(model=marked), backend="none")
    real.run("run")
    assert_far_below_the_limits(real)


@pytest.mark.parametrize(
    "stack", ["torch2.13", *(pytest.param(name, marks=pytest.mark.full) for name in ("ipex2.8", "torch2.3"))]
)
def test_an_error_while_tracing_gives_its_own_cause(real, stack):
    plant(real, module(forward="x = torch.cat([x] * 20 + [x[0]])"), stack)
    real.run("run", expect=1)
    assert "Expected 2-D tensors, but got 1-D" in real.row()["error"] and "FakeTensor(" not in real.row()["error"]
