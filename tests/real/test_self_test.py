"""`doctor --self-test`, in an environment that is active."""

import os

import pytest

from tests.support import stand_in
from tests.support.scripts import scripts

pytestmark = [pytest.mark.real, pytest.mark.full]
WORKLOAD = {"it": {"script": "habits.py mixup", "stages": [2]}}


def self_test(real, expect=0, **variables):
    programs = real.run("shell", "torch2.13", "--", "python", "-c", "import sys; print(sys.prefix)").out.splitlines()[
        -1
    ]
    (real.folder / "matrix.yaml").unlink()
    before, variables = set(real.folder.rglob("*")), {"PATH": f"{programs}/bin:{os.environ['PATH']}", **variables}
    answer = real.run("doctor", "--self-test", "--json", env=variables, expect=expect).json
    assert set(real.folder.rglob("*")) == before
    return answer


def test_on_the_cpu_it_tells_them_apart(real):
    scripts(real, WORKLOAD)
    trainings = self_test(real)["trainings"]
    assert [(one["status"], one["verdict"]) for one in trainings] == [("passed", "go")] * 3 + [("passed", "no-go")] * 5
    assert all(0 < max(one["shares"].values()) < 1 for one in trainings[:3])


@pytest.mark.parametrize("is_wrong", ["", "1"])
def test_on_the_simulated_device_it_fails_only_with_a_planted_kernel(real, is_wrong):
    stand_in.on_the_stand_in(real, WORKLOAD)
    answer = self_test(real, int(bool(is_wrong)), **stand_in.VARIABLES, STAND_IN_WRONG_KERNEL=is_wrong)
    assert answer["accelerator"] == "hpu"
    assert answer["trainings"][0]["status"] == ("failed" if is_wrong else "passed")
