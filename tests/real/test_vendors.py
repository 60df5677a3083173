"""The nearest real things to the vendors' stacks that a CPU can run."""

import re

import pytest

from tests.support import machine
from tests.support.scripts import assert_far_below_the_limits, checks
from tests.support.workspace import ROOT, SHIPPED

pytestmark = [pytest.mark.real, pytest.mark.full]
ACCELERATORS = SHIPPED["accelerators"]
GAUDI = {name: stack for name, stack in ACCELERATORS["hpu"]["stacks"].items() if not name.endswith("-fork")}


@pytest.mark.parametrize("name", ["ipex2.1", "ipex2.3", "ipex2.5", "ipex2.6", "ipex2.7"])
def test_each_ipex_generation_trains_on_its_cpu_build(real, name):
    real.matrix({name: ACCELERATORS["cpu"]["stacks"][name]}, stages=[2, 3])
    real.run("run")
    assert {(row["status"], row["ipex"][:3]) for row in real.csv()} == {("passed", name.removeprefix("ipex"))}
    assert_far_below_the_limits(real)


def on_the_stand_in(real, stack, deepspeed, **top):
    machine.add_gaudis([4, 5])
    torch = stack["inherit"][0].replace("*", "0")
    env = {**ACCELERATORS["hpu"]["env"], "PYTHONPATH": str(ROOT / "tests/support/bridge")}
    install = {"python": ">=3.10,<3.13", "install": [torch, deepspeed]}
    real.matrix({"gaudi": install}, "hpu", env=env, backend="none", **top)


@pytest.mark.parametrize("name", GAUDI)
def test_each_gaudi_pin_trains_through_deepspeeds_hpu_accelerator(real, name):
    on_the_stand_in(real, GAUDI[name], GAUDI[name]["install"][0], stages=[2, 3], ranks=2)
    real.run("run")
    for stage in (2, 3):
        assert real.row(stage=stage)["device"] == "hpu"
        assert {check["status"] for check in checks(real, stage=stage).values()} == {"passed"}


def test_the_stand_in_shows_the_releases_that_cant_start_on_gaudi(real):
    on_the_stand_in(real, GAUDI["gaudi1.18"], "deepspeed==0.17.4")
    real.run("run", expect=1)
    assert real.row()["phase"] == "init" and "device_id" in real.row()["error"]


def test_intels_runtime_loads_under_another_oneapis_library_path(real, tmp_path):
    """The torch here does only what the XPU build does first: it loads the SYCL runtime that came with it."""
    real.matrix({"oneapi": ["intel-sycl-rt==2025.0.4"]})
    cache = {"ZEROMATRIX_CACHE": str(tmp_path / "cache")}
    real.run("run", "--install-only", env=cache)
    (oneapi,) = (tmp_path / "cache").glob("envs/*/*/lib")
    real.write(
        "modules/torch.py",
        """
        import ctypes, os, sys
        ctypes.CDLL(f"{sys.prefix}/lib/libsycl.so.8")
        loaders = {line.split()[-1] for line in open("/proc/self/maps") if "libur_loader" in line}
        own = [path.startswith(os.path.realpath(sys.prefix)) for path in loaders]
        raise ImportError(f"loaded {own}, CCL_ROOT {os.environ['CCL_ROOT'] == sys.prefix}")
        """,
    )
    stack, env = {"wheel": ["intel-sycl-rt==2025.3.1"]}, {"PYTHONPATH": str(real.folder / "modules")}
    real.matrix(stack, env=env)
    real.run("run", expect=1, env={**cache, "LD_LIBRARY_PATH": str(oneapi)})
    assert real.row()["error"] == "ImportError: loaded [True], CCL_ROOT True"

    real.matrix(stack, env={**env, "LD_PRELOAD": str(oneapi / "libur_loader.so.0")})
    real.run("run", expect=3, env=cache)
    assert re.search("libur_loader.so.0 hides the stack's own .* LD_PRELOAD", real.row()["error"])
