"""The newest release of everything, so that a private part that has moved shows within a night."""

import pytest

from tests.support.parity import statuses
from tests.support.scripts import fine_tune, two_sides

pytestmark = [pytest.mark.real, pytest.mark.full]
NEWEST = ["torch", "deepspeed", "transformers", "accelerate", "trl"]
SFT = "-m trl.scripts.sft --model_name_or_path model --dataset_name chats --output_dir out --report_to none"


@pytest.mark.parametrize("stage", [3, "ddp", "fsdp2"])
def test_trainer_passes_parity(real, stage):
    workload = fine_tune() if stage == 3 else {"script": fine_tune()["script"].replace("--deepspeed {ds_config} ", "")}
    two_sides(real, {"it": workload}, {"newest": NEWEST}, stages=[stage], ranks=2)
    passed = statuses(real.run("parity", "--json").json)
    assert passed.keys() >= {"accumulation", "ranks", "restart"} and set(passed.values()) == {"passed"}


def test_trl_passes_parity(real):
    two_sides(real, {"it": {"script": SFT}}, {"newest": NEWEST}, stages=["ddp"], ranks=1)
    real.run("shell", "cpu-ddp(newest)", "--", "python", "tiny_chat.py")
    assert statuses(real.run("parity", "--json").json)["checkpointing"] == "passed"
