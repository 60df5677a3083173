"""A wrong gradient can't hide, and a right stack never trips the check."""

import json

import pytest

from tests.support.models import module, plant
from tests.support.workspace import shipped_stack

pytestmark = pytest.mark.real
ENGINE = "from deepspeed.runtime.engine import DeepSpeedEngine as Engine\n"
# Faults planted in the real engine, which plain torch doesn't have.
LAST_MICRO_STEP_ONLY = (
    ENGINE
    + """
backward = Engine.backward
def last_only(self, loss):
    return backward(self, loss * self.gradient_accumulation_steps() * self.is_gradient_accumulation_boundary())
Engine.backward = last_only
"""
)
ONE_SMALL_TENSOR = (
    ENGINE
    + """
start = Engine.__init__
def broken(self, *args, **kwargs):
    start(self, *args, **kwargs)
    self.module.tiny.register_hook(lambda gradient: gradient * 0)
Engine.__init__ = broken
"""
)
WRONG_BACKEND = """
@torch._dynamo.register_backend
def doubling(graph, inputs):
    return lambda *args: tuple(output * 2 for output in graph(*args))
"""
STALE_WEIGHTS = (
    ENGINE
    + """
step = Engine.step
def stale(self):
    before = [parameter.detach().clone() for parameter in self.module.parameters()]
    step(self)
    for parameter, old in zip(self.module.parameters(), before):
        parameter.data.copy_(old)
Engine.step = stale
"""
)


def with_tiny(text):
    return text.replace(
        "super().__init__()", "super().__init__()\n        self.tiny = torch.nn.Parameter(torch.zeros(1))"
    )


@pytest.mark.parametrize(
    ("text", "backend", "words"),
    [
        (module(top=LAST_MICRO_STEP_ONLY, batch="return torch.ones(4, 16)"), "eager", "also wrong without compile"),
        (
            with_tiny(module(top=ONE_SMALL_TENSOR, forward="x = x + self.tiny * 0.05")),
            "eager",
            "the update of tiny is off by 1",
        ),
        (module(top=WRONG_BACKEND), "doubling", "correct without compile"),
        (module(top=STALE_WEIGHTS), "eager", "the weight update is off"),
        (module(forward="x = x * float('nan')"), "eager", "the loss is nan"),
    ],
    ids=["accumulation with a constant batch", "one small tensor", "compiler", "stale weights", "nan"],
)
def test_wrong_training_fails(real, text, backend, words):
    plant(real, text, backend=backend)
    real.run("run", expect=1)
    assert (real.row()["status"], real.row()["phase"]) == ("failed", "numerics")
    assert words in real.row()["error"]


AWKWARD = """
import itertools, os, torch
from torch import nn

stream = itertools.count(int(os.environ["RANK"]))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(32, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.3, batch_first=True)
        self.frozen = nn.Linear(16, 16).requires_grad_(False)
        self.head = nn.Linear(16, 32, bias=False)
        self.head.weight = self.words.weight

    def forward(self, tokens, scale):
        hidden = nn.functional.dropout(self.layer(self.words(tokens)), 0.5)
        return {"logits": self.head(self.frozen(hidden + torch.randn_like(hidden) * scale))}


def model():
    return Model()


def batch():
    return {"tokens": (torch.arange(8) * next(stream) % 32).view(2, 4), "scale": 0.1}
"""


def test_dropout_noise_tied_and_frozen_weights_and_a_data_stream_pass(real):
    plant(real, AWKWARD, ranks=2)
    real.run("run")
    assert float(real.row()["weight_error"]) < 0.02


def test_a_model_that_differs_from_itself_is_not_blamed_on_the_stack(real):
    plant(
        real,
        module(
            top="own = torch.Generator().manual_seed(1)", forward="x = x * torch.randn(16, generator=own).to(x.dtype)"
        ),
    )
    real.run("run", expect=3)
    assert "plain torch differs from itself" in real.row()["error"]


def test_the_check_does_not_change_the_counts(real):
    real.write("mine.py", module(forward='print("a")'))
    workloads = {"checked": {"module": "mine.py"}, "unchecked": {"module": "mine.py", "numerics": False}}
    real.matrix({"torch2.13": shipped_stack("torch2.13")}, workloads=workloads)
    assert "unchecked: the numerics were not checked" in real.run("run").out
    checked, unchecked = (
        [row[name] for name in ("breaks", "dynamo_breaks", "graphs", "recompiles", "weight_error")]
        for row in real.csv()
    )
    assert checked[:-1] == unchecked[:-1] and checked[-1] and not unchecked[-1]


def test_the_users_own_ds_config(real):
    config = {
        "train_batch_size": "auto",
        "gradient_accumulation_steps": 2,
        "gradient_clipping": "auto",
        "bf16": {"enabled": False},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"},
    }
    real.write("ds.json", json.dumps(config))
    real.matrix(
        {"torch2.13": shipped_stack("torch2.13")}, stages=[1], workloads={"transformer": {"ds_config": "ds.json"}}
    )
    real.run("run")
    assert real.row()["dtype"] == "fp32" and float(real.row()["weight_error"]) < 1e-3
