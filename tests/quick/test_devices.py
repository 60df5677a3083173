import shutil

import pytest

from tests.support import machine
from tests.support.workspace import ROOT, finish
from zeromatrix.environment.indexes import override_variable
from zeromatrix.model.accelerators import ACCELERATORS


def devices(name, **variables):
    return ACCELERATORS[name].devices({"PATH": "/nowhere", **variables})


def test_xpus_are_intels_render_nodes(tmp_path):
    machine.add_xpus(2)
    machine.add_xpus(1, vendor="0x10de", first=130)
    machine.put("sys/class/drm/renderD131/device/vendor", "0x8086")  # listed, but not passed into the container
    assert devices("xpu") == ["0", "1"]
    assert devices("xpu", ZE_AFFINITY_MASK="1,7") == ["1"]
    tool = tmp_path / "sycl-ls"
    tool.write_text("#!/bin/sh\n" + "echo '[level_zero:gpu] Max'; echo '[opencl:gpu] Max'\n" * 4)
    tool.chmod(0o755)
    assert len(devices("xpu", PATH=str(tmp_path))) == 4


def test_gaudis_go_by_module_id():
    machine.add_gaudis([6, 2, 3])
    assert devices("hpu") == ["2", "3", "6"]
    assert devices("hpu", HABANA_VISIBLE_MODULES="6,0") == ["6"]


@pytest.mark.parametrize(
    ("visible", "found"), [("", []), ("-1", []), ("1", ["1"]), ("GPU-ab12", ["GPU-ab12"]), ("1,0", ["1", "0"])]
)
def test_cuda_stays_inside_the_users_variable(visible, found):
    for node in ("nvidia3", "nvidia5", "nvidiactl"):
        machine.put(f"dev/{node}")
    assert devices("cuda", CUDA_VISIBLE_DEVICES=visible) == found


def test_rocms_two_variables_nest():
    machine.add_amd_gpus(4)
    user = {"ROCR_VISIBLE_DEVICES": "1,2,3", "HIP_VISIBLE_DEVICES": "0,2", "CUDA_VISIBLE_DEVICES": "1"}
    assert devices("rocm", **user) == ["1", "3"]
    assert ACCELERATORS["rocm"].restrict(user, ["3"]) == {"ROCR_VISIBLE_DEVICES": "3"}


@pytest.mark.parametrize(("family", "looked_for"), [("xpu-zero3", "/dev/dri"), ("hpu-zero3", "/dev/accel")])
def test_a_missing_device_skips_by_hand_and_fails_in_ci(work, index, monkeypatch, family, looked_for):
    work.matrix({})
    shutil.copy(ROOT / "matrix.yaml", work.folder)
    for name in work.project.matrix.file.indexes:
        monkeypatch.setenv(override_variable(name), index.url)

    last = work.nox("-s", family).out.splitlines()[-1]
    assert last.startswith("Nothing ran") and looked_for in last
    work.run("run", family, expect=3)
    assert not work.results.exists()

    work.nox("-s", family, env={"CI": "true"}, expect=1)
    work.run("run", family, env={"CI": "true"}, expect=3)
    assert {row["status"] for row in work.csv() if row["run"]} == {"error"}
    assert index.requests == []


def test_a_default_cell_skips_in_ci_too(work):
    work.matrix({"one": ["torch"]}, "xpu", ranks=2)
    machine.add_xpus(1)
    assert "2 xpu devices needed, 1 found" in work.nox("-j", "2", env={"CI": "true"}).out
    assert work.runs() == []


def test_cells_at_once_never_share_a_device(work, index, tmp_path):
    hold = f"""
import os, pathlib, time
mine = pathlib.Path({str(tmp_path)!r}, "held" + os.environ["ZE_AFFINITY_MASK"])
mine.mkdir()
time.sleep(1)
mine.rmdir()
raise ImportError(os.environ["ZE_AFFINITY_MASK"])
"""
    index.add("torch", "1.0", code=hold)
    machine.add_xpus(4)
    work.matrix({"one": ["torch"]}, "xpu", stages=[0, 1, 2, 3])
    for process in [work.start("run", "-j", "4", env={"ZE_AFFINITY_MASK": "2,3"}) for _ in range(2)]:
        errors = [line for line in finish(process, 1).out.splitlines() if "failed in import (" in line]
        assert len(errors) == 4 and all(line.endswith(("ImportError: 2", "ImportError: 3")) for line in errors)


@pytest.mark.parametrize(
    ("pins", "words"),
    [
        (["torch==2.13.0", "intel-extension-for-pytorch==2.8.0"], "IPEX 2.8.0 needs torch 2.8, not 2.13.0"),
        (["torch==2.5.1", "oneccl_bind_pt==2.3.100+xpu"], "oneccl_bind_pt 2.3.100+xpu needs torch 2.3"),
        (["torch==2.8.0", "intel_extension_for_pytorch==2.8.0", "deepspeed==0.18.7"], "has dropped IPEX"),
    ],
)
def test_doctor_catches_pins_that_do_not_go_together(work, index, pins, words):
    work.matrix({"one": pins})
    assert words in work.run("doctor", expect=1).out
    assert index.requests == []


def test_doctor_says_what_can_run(work):
    work.matrix({"fine": ["torch"], "old": {"install": ["torch"], "python": "3.99"}})
    found = {each["subject"]: each for each in work.run("doctor", "--json", env={"CXX": "no-such-compiler"}).json}
    assert [found[name]["status"] for name in ("cpu/fine", "cpu/old", "compiler")] == ["ok", "error", "warning"]
    assert "GB free" in found["disk"]["text"]
    work.run("doctor", "cpu-zero2(old)", expect=3)
