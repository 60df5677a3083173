"""A machine's driver, toolkit and other jobs are never the stack's fault."""

import os

import pytest

from tests.support import machine
from zeromatrix.base.errors import CouldNotTell
from zeromatrix.devices import leases, occupancy

NVCC = "Cuda compilation tools, release {0}, V{0}.131"
SMI = "| NVIDIA-SMI 550.90   Driver Version: 550.90   CUDA Version: {} |"


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """Two NVIDIA cards, and a function that puts a shell script on PATH."""
    folder = tmp_path / "tools"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    (tmp_path / "bin").symlink_to(folder)
    monkeypatch.setenv("SLURM_JOB_ID", f"{os.getpid()}{tmp_path.name}")  # devices of its own, apart from other tests'
    machine.put("dev/nvidia0")
    machine.put("dev/nvidia1")

    def put(name, script):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)

    return put


def used(*gigabytes):
    return "; ".join(f"echo '{card}, GPU-a{card}, {size * 1000}, 80000'" for card, size in enumerate(gigabytes))


@pytest.mark.parametrize(
    ("pins", "driver", "nvcc", "statuses", "words"),
    [
        (["torch==2.13.0"], "12.4", "13.0", ["error"], "install driver 580 or later, or take a CUDA 12 build"),
        (["torch==2.13.0+cu126"], "12.4", "12.4", ["ok"], "can run"),
        (["torch==2.8.0"], "13.0", "13.0", ["warning", "ok"], "is of CUDA 13.0 and its torch of CUDA 12"),
        (["torch==2.13.0", "deepspeed==0.20.3"], "13.0", None, ["warning", "ok"], "no nvcc was found"),
        (["torch==2.8.0", "deepspeed==0.17.5"], "13.0", None, ["error"], "asks for it as it is imported"),
        (["torch"], "12.4", "12.4", ["ok"], "can run"),
    ],
)
def test_doctor_compares_the_driver_and_nvcc_with_torch(work, tools, pins, driver, nvcc, statuses, words):
    tools("nvidia-smi", f"echo '{SMI.format(driver)}'")
    if nvcc:
        tools("nvcc", f"echo '{NVCC.format(nvcc)}'")
    work.matrix({"one": pins}, "cuda")
    found = work.run("doctor", "--json", expect=0 if "ok" in statuses else 3).json
    own = [each for each in found if each["subject"] == "cuda/one" and "headers" not in each["text"]]
    assert [each["status"] for each in own] == statuses and words in own[0]["text"]


def test_doctor_asks_for_no_nvcc_where_only_torchs_engines_train(work, tools):
    work.matrix({"zero": ["torch"], "plain": {"install": ["torch"], "stages": ["ddp", "fsdp2"]}}, "cuda")
    assert [each["subject"] for each in work.run("doctor", "--json").json if "no nvcc" in each["text"]] == ["cuda/zero"]


def test_doctor_reads_the_build_from_the_index_and_the_driver_from_the_kernel(work, tools):
    machine.put("proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX x86_64 Kernel Module  470.256.02  Thu May")
    indexes = {"own": "https://example.invalid/whl/cu126"}
    work.matrix({"one": [{"index": "own", "packages": ["torch==2.13.0"]}]}, "cuda", indexes=indexes)
    assert "built for CUDA 12, and the driver runs only CUDA 11" in " ".join(work.run("doctor", expect=3).out.split())


FAILURES = {
    "no-nvcc": "class MissingCUDAException(Exception): ...\nraise MissingCUDAException('CUDA_HOME does not exist')",
    "no-compiler": "import subprocess; subprocess.run(['/no/cuda/bin/nvcc', '-V'])",
    "other-nvcc": "raise Exception('>- DeepSpeed Op Builder: Installed CUDA version 12.4 does not match the version')",
    "old-driver": "raise RuntimeError('CUDA error: the provided PTX was compiled with an unsupported toolchain.')",
    "no-header": (
        "print('ATen/CUDAContextLight.h:7:10: fatal error: cusparse.h: No such file or directory')\n"
        "raise RuntimeError(\"Error building extension 'fused_adam'\")"
    ),
    "wrong-source": (
        "print('adam.cu(12): error: identifier \"at::Half2\" is undefined')\n"
        "raise RuntimeError(\"Error building extension 'fused_adam'\")"
    ),
}


def test_a_missing_toolkit_is_an_error_and_a_wrong_source_a_failure(work, index, tools):
    index.add("torch", "1.0", code="import os; exec(os.environ['FAILURE'])")
    work.matrix({name: {"install": ["torch"], "env": {"FAILURE": code}} for name, code in FAILURES.items()}, "cuda")
    work.run("run", "cuda-zero2", expect=1)
    statuses = {row["stack"]: row["status"] for row in work.csv()}
    assert statuses == {**dict.fromkeys(FAILURES, "error"), "wrong-source": "failed"}
    assert "cusparse.h: No such file" in work.row(stack="no-header")["error"]


TORCH = """
import os, types, warnings
OLD = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver"

def is_available():
    if os.environ["BUILD"] == "warns":
        warnings.warn(f"CUDA initialization: {OLD}")
    return False

def init():
    raise RuntimeError(OLD)

version = types.SimpleNamespace(cuda=None if os.environ["BUILD"] == "cpu" else "13.0")
cuda = types.SimpleNamespace(is_available=is_available, init=init)
__version__ = "1.0"
"""


def test_an_old_driver_is_an_error_that_quotes_torch(work, index, tools):
    index.add("torch", "1.0", code=TORCH)
    work.matrix({name: {"install": ["torch"], "env": {"BUILD": name}} for name in ("warns", "silent", "cpu")}, "cuda")
    work.run("run", "cuda-zero2", expect=1)
    assert {row["stack"]: row["status"] for row in work.csv()} == {"warns": "error", "silent": "error", "cpu": "failed"}
    assert "CUDA initialization: The NVIDIA driver on your system is too old" in work.row(stack="warns")["error"]
    assert "RuntimeError: The NVIDIA driver on your system is too old" in work.row(stack="silent")["error"]


@pytest.mark.parametrize(
    ("gigabytes", "device", "status"), [((79, 0), 1, "failed"), ((20, 0), 1, "failed"), ((30, 50), 0, "error")]
)
def test_a_cell_gets_the_emptiest_device_and_no_blame_for_sharing_it(work, index, tools, gigabytes, device, status):
    tools("nvidia-smi", used(*gigabytes))
    code = "import os; raise RuntimeError('CUDA out of memory on ' + os.environ['CUDA_VISIBLE_DEVICES'])"
    index.add("torch", "1.0", code=code)
    work.matrix({"one": ["torch"]}, "cuda")
    work.run("run", expect=1 if status == "failed" else 3)
    assert work.row()["status"] == status and work.row()["error"].endswith(f"out of memory on {device}")
    assert ("another job holds 38% of cuda device 0" in work.row()["error"]) == (status == "error")


def test_a_job_that_comes_during_the_row_takes_the_blame_too(work, index, tools, tmp_path):
    tools("nvidia-smi", f"if [ -e '{tmp_path}/came' ]; then {used(70, 0)}; else {used(0, 0)}; fi")
    index.add("torch", "1.0", code=f"open('{tmp_path}/came', 'w'); raise RuntimeError('CUDA out of memory')")
    work.matrix({"one": ["torch"]}, "cuda")
    work.run("run", expect=3)
    assert work.row()["error"].startswith("another job holds 88% of cuda device 0")


def test_a_filled_device_is_not_handed_out_but_one_of_our_own_cells_is_waited_for(tools, monkeypatch, tmp_path):
    monkeypatch.setattr(leases, "EMPTYING_SECONDS", 0)
    monkeypatch.setenv("ZEROMATRIX_CACHE", str(tmp_path / "cache"))

    def lease(count):
        def refuse_to_wait(text):
            raise TimeoutError(text)

        return leases.lease(leases.Needs("cuda", count, 0), ["0", "1"], refuse_to_wait)

    tools("nvidia-smi", used(75, 0))
    with pytest.raises(CouldNotTell, match="holds 94% of cuda device 0, which leaves 1 of the 2 needed"), lease(2):
        pass
    with lease(1) as mine:
        assert mine == ["1"]
        tools("nvidia-smi", used(75, 79))
        with pytest.raises(TimeoutError, match="waiting for a device"), lease(1):
            pass


def test_each_vendors_memory_is_read(tools):
    def shares(accelerator, *devices):
        return occupancy.in_use(accelerator, list(devices), os.environ)

    tools("nvidia-smi", f"echo '0, GPU-a0, [N/A], [N/A]'; {used(0, 40)}")
    assert shares("cuda", "0", "GPU-a1", "MIG-b") == {"GPU-a1": 0.5}
    tools("nvidia-smi", "echo 'Failed to initialize NVML: Driver/library version mismatch'")
    assert shares("cuda", "0") == {}

    tools("hl-smi", "echo '6, 98304, 98304'; echo '2, 768, 98304'")
    assert shares("hpu", "2", "6") == {"6": 1.0}

    machine.add_xpus(2)
    tools("sycl-ls", "echo '[level_zero:gpu] Max';" * 4)
    tools("xpu-smi", "echo 'Timestamp, DeviceId, GPU Memory Utilization (%)'; echo '1:2, 0, 0.1'; echo '1:2, 1, 90'")
    assert shares("xpu", *"0123") == {"2": 0.9, "3": 0.9}

    machine.add_amd_gpus(2)
    for node, size in ((1, 1), (2, 25)):
        machine.put(f"sys/class/kfd/kfd/topology/nodes/{node}/properties", f"drm_render_minor {140 - node}")
        machine.put(f"sys/class/drm/renderD{140 - node}/device/mem_info_vram_used", size)
        machine.put(f"sys/class/drm/renderD{140 - node}/device/mem_info_vram_total", 100)
    assert shares("rocm", "0", "1") == {"1": 0.25}
