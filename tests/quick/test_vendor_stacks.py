"""Every shipped vendor stack, installed from indexes shaped like the vendors' own."""

import resource
import subprocess
import sys
import zipfile
from contextlib import ExitStack
from io import BytesIO

import pytest

from tests.support.index import Index, source_tree, wheel
from tests.support.machine import environments, newest_versions
from tests.support.workspace import ROOT, commit, git
from zeromatrix.base.errors import CouldNotTell
from zeromatrix.cells.project import Project
from zeromatrix.environment import compatibility, pythons
from zeromatrix.environment.indexes import override_variable

IPEX, CCL, TRITON, SYCL = "intel-extension-for-pytorch", "oneccl-bind-pt", "pytorch-triton-xpu", "intel-sycl-rt"
VENDOR_WHEELS = {
    "intel-xpu": [
        *(("torch", version, ["sympy"]) for version in ("2.3.1+cxx11.abi", "2.5.1+cxx11.abi")),
        (IPEX, "2.3.110+xpu", ["numpy"]),
        *((IPEX, version, ["numpy", f"{SYCL}==2025.0.4"]) for version in ("2.5.10+xpu", "2.6.10+xpu", "2.7.10+xpu")),
        (IPEX, "2.8.10+xpu", ["numpy", f"{SYCL}==2025.1.1"]),
        *((CCL, version, []) for version in ("2.3.100+xpu", "2.5.0+xpu", "2.6.0+xpu", "2.7.0+xpu", "2.8.0+xpu")),
    ],
    "pytorch-xpu": [
        ("torch", "2.6.0+xpu", [f"{TRITON}==3.2.0", f"{SYCL}==2025.0.2"]),
        ("torch", "2.7.0+xpu", [f"{TRITON}==3.3.0", f"{SYCL}==2025.0.4"]),
        ("torch", "2.8.0+xpu", [f"{TRITON}==3.4.0", f"{SYCL}==2025.1.1"]),
        ("torch", "2.10.0+xpu", ["triton-xpu==3.6.0", SYCL]),
        *((TRITON, version, []) for version in ("3.2.0", "3.3.0", "3.4.0")),
        ("torch", "2.13.0+xpu", ["triton-xpu==3.7.2", SYCL]),
        ("torch", "2.14.1+xpu", ["triton-xpu==3.8.0", SYCL]),
        *(("triton-xpu", version, []) for version in ("3.6.0", "3.7.2", "3.8.0")),
    ],
    "pytorch-xpu-nightly": [(TRITON, "3.1.0+91b14bf559", [])],
    "pytorch-cuda": [("torch", "2.13.0+cu130", ["triton"])],
    "pytorch-cuda12": [("torch", "2.13.0+cu126", ["triton"])],
    "pytorch-rocm": [("torch", "2.10.0+rocm7.1", ["triton-rocm==3.6.0"]), ("triton-rocm", "3.6.0", [])],
    "pytorch-rocm72": [("torch", "2.14.1+rocm7.2", ["triton-rocm==3.8.0"]), ("triton-rocm", "3.8.0", [])],
    "habana": [],
}
HOSTS = {
    "xpu/ipex2.1": {"torch": "2.1.0.post0+cxx11.abi", IPEX: "2.1.20+xpu"},
    **{
        f"hpu/gaudi{release}{fork}": {"torch": torch, "habana-torch-plugin": release}
        for release, torch in (
            ("1.18", "2.4.0a0+git74cd574"),
            ("1.21", "2.6.0+hpu"),
            ("1.22", "2.7.1+hpu"),
            ("1.24", "2.11.0"),
        )
        for fork in ("", "-fork")
    },
}
EXPECTED = {
    "xpu/ipex2.1": {"deepspeed": "0.14.4", "numpy": "1.26"},
    "xpu/ipex2.3": {
        "torch": "2.3.1+cxx11.abi",
        IPEX: "2.3.110+xpu",
        CCL: "2.3.100+xpu",
        "triton-xpu": "3.0.0b2",
        "deepspeed": "0.15.3",
    },
    "xpu/ipex2.5": {
        "torch": "2.5.1+cxx11.abi",
        IPEX: "2.5.10+xpu",
        CCL: "2.5.0+xpu",
        TRITON: "3.1.0+91b14bf559",
        "deepspeed": "0.16.4",
    },
    "xpu/ipex2.6": {
        "torch": "2.6.0+xpu",
        IPEX: "2.6.10+xpu",
        CCL: "2.6.0+xpu",
        TRITON: "3.2.0",
        SYCL: "2025.0.4",
        "deepspeed": "0.16.4",
    },
    "xpu/ipex2.7": {"torch": "2.7.0+xpu", IPEX: "2.7.10+xpu", CCL: "2.7.0+xpu", TRITON: "3.3.0", "deepspeed": "0.16.8"},
    "xpu/ipex2.8": {"torch": "2.8.0+xpu", IPEX: "2.8.10+xpu", CCL: "2.8.0+xpu", TRITON: "3.4.0", "deepspeed": "0.16.9"},
    "xpu/torch2.10": {"torch": "2.10.0+xpu", "triton-xpu": "3.6.0", "deepspeed": "0.20.3"},
    "xpu/torch2.13-xpu": {"torch": "2.13.0+xpu", "triton-xpu": "3.7.2", "deepspeed": "0.20.3"},
    "xpu/torch2.14-xpu": {"torch": "2.14.1+xpu", "triton-xpu": "3.8.0", "deepspeed": "0.20.4"},
    "hpu/gaudi1.18": {"deepspeed": "0.20.3", "transformers": "4.44.0.dev0"},
    "hpu/gaudi1.18-fork": {"deepspeed": "0.14.4+hpu.synapse.v1.18.0", "transformers": "4.44.0.dev0"},
    "hpu/gaudi1.21": {"deepspeed": "0.20.3", "transformers": "4.44.0.dev0"},
    "hpu/gaudi1.21-fork": {"deepspeed": "0.16.1+hpu.synapse.v1.21.0", "transformers": "4.44.0.dev0"},
    "hpu/gaudi1.22": {"deepspeed": "0.20.3", "transformers": "4.44.0.dev0"},
    "hpu/gaudi1.22-fork": {"deepspeed": "0.16.1+hpu.synapse.v1.22.0", "transformers": "4.44.0.dev0"},
    "hpu/gaudi1.24": {"deepspeed": "0.20.3", "transformers": "4.44.0.dev0"},
    "cuda/torch2.13-cu126": {"torch": "2.13.0+cu126", "triton": "3.7", "deepspeed": "0.20.3"},
    "cuda/torch2.13-pypi": {"torch": "2.13.0", "triton": "3.7", "deepspeed": "0.20.3"},
    "cuda/torch2.13-cu130": {"torch": "2.13.0+cu130", "triton": "3.7", "deepspeed": "0.20.3"},
    "cuda/torch2.16-pypi": {"torch": "2.16.0", "triton": "3.7", "deepspeed": "0.20.4"},
    "rocm/torch2.14-rocm7.2": {"torch": "2.14.1+rocm7.2", "triton-rocm": "3.8.0", "deepspeed": "0.20.4"},
    "rocm/torch2.10-rocm7.1": {"torch": "2.10.0+rocm7.1", "triton-rocm": "3.6.0", "deepspeed": "0.20.3"},
}
STACKS = {f"{stack.accelerator.name}/{stack.name}": stack for stack in Project.load(ROOT / "matrix.yaml").stacks}


def make_host(folder, packages, python=sys.executable):
    subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
    site = next(folder.glob("lib/*/site-packages"))
    for name, version in packages.items():
        zipfile.ZipFile(BytesIO(wheel(name, version, ["not-on-any-index"])[1])).extractall(site)
    return str(folder / "bin/python")


@pytest.fixture
def vendors(work, index, monkeypatch, tmp_path):
    """The shipped matrix.yaml, with every address led to this machine."""
    for name, versions in {
        "deepspeed": {found["deepspeed"] for found in EXPECTED.values() if "+" not in found["deepspeed"]},
        **dict.fromkeys(("torch", IPEX, CCL), ("2.8.0", "99.0")),
        SYCL: ("2025.0.2", "2025.0.4", "2025.1.1"),
        "numpy": ("1.26", "2.2"),
        "sympy": ["1.13"],
        "setuptools": ["80", "82"],
        "triton": ["3.7"],
    }.items():
        for version in versions:
            index.add(name, version, ["torch", "numpy"] if name == "deepspeed" else [])
    for version in ("2.13.0", "2.16.0"):
        index.add("torch", version, ["triton"])
    for ref, version in (("1.18.0", "0.14.4"), ("1.21.0", "0.16.1"), ("1.22.0", "0.16.1")):
        fork = source_tree(tmp_path / "HabanaAI/DeepSpeed.git", "deepspeed", f"{version}+hpu.synapse.v{ref}", ["torch"])
        git(fork, "branch", ref, commit(fork))
    transformers = source_tree(tmp_path / "huggingface/transformers.git", "transformers", "4.44.0.dev0")
    git(transformers, "branch", "6c3f168b3", commit(transformers))
    with ExitStack() as served:
        for name, wheels in VENDOR_WHEELS.items():
            vendor = served.enter_context(Index(password="vendor-pw", unknown=403))
            for found in wheels:
                vendor.add(*found)
            monkeypatch.setenv(override_variable(name), vendor.with_password("vendor-pw"))
        releases = served.enter_context(Index())
        releases.add("triton_xpu", "3.0.0b2", tag="cp310-cp310-linux_x86_64")
        text = (ROOT / "matrix.yaml").read_text().replace("git+https://github.com", f"git+{tmp_path.as_uri()}")
        download = "https://github.com/intel/intel-xpu-backend-for-triton/releases/download/v3.0.0b2"
        work.write("matrix.yaml", text.replace(download, f"{releases.root}/files"))
        assert set(work.project.matrix.file.indexes) == set(VENDOR_WHEELS)
        yield


@pytest.mark.parametrize("name", [name for name in STACKS if not name.startswith("cpu/")])
def test_it_installs_its_exact_pins_without_a_device(work, vendors, tmp_path, name):
    stack = STACKS[name]
    try:
        python = pythons.find(stack.settings.python).path
    except CouldNotTell as missing:
        pytest.skip(str(missing))
    host = {"ZEROMATRIX_HOST_PYTHON": make_host(tmp_path / "image", HOSTS[name], python)} if name in HOSTS else {}
    work.run("run", "--install-only", f"{stack.accelerator.name}-ops({stack.name})", env=host)

    versions, expected = newest_versions(), EXPECTED[name] | HOSTS.get(name, {})
    assert {package: versions.get(package) for package in expected} == expected
    assert versions["setuptools"] == ("80" if "ipex" in name and name != "xpu/ipex2.8" else "82")
    assert ("triton" in versions) == name.startswith("cuda/")
    assert bool(list(environments()[0][0].glob("lib/*/site-packages/torch*"))) == (name not in HOSTS)


def test_no_shipped_stack_has_pins_that_conflict():
    assert [found for stack in STACKS.values() for found in compatibility.conflicts(stack, ROOT)] == []


def test_another_host_skips_and_names_the_image(work, index, tmp_path):
    work.matrix({"one": {"inherit": ["torch==2.4.*"], "install": ["deepspeed"], "image": "gaudi:1.18"}})
    done = work.run("run", expect=3, env={"ZEROMATRIX_HOST_PYTHON": make_host(tmp_path / "image", {"torch": "2.6.0"})})
    assert "the host has torch 2.6.0, not torch==2.4.*; run it in the image gaudi:1.18" in done.out
    assert (index.requests, work.runs()) == ([], [])


def test_the_hosts_torch_is_never_replaced(work, index, tmp_path):
    index.add("torch", "9.0")
    index.add("picky", "1.0", ["torch>=9"])
    work.matrix({"one": {"inherit": [], "install": ["picky"]}})
    work.run("run", expect=1, env={"ZEROMATRIX_HOST_PYTHON": make_host(tmp_path / "image", {"torch": "2.4.0"})})
    assert work.row()["phase"] == "install" and "torch" in work.row()["error"]


def test_a_set_up_script_is_sourced_and_a_missing_one_skips(work, index):
    report = """
import os, resource
limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
raise ImportError(f"{os.environ['FROM_SCRIPT']} {os.environ['BOTH']} {limit}")
"""
    index.add("torch", "1.0", code=report)
    work.matrix(
        {
            "one": {
                "install": ["torch"],
                "setup_script": "set vars.sh",
                "image": "oneapi:2024",
                "open_files": 900,
                "env": {"BOTH": "${FROM_SCRIPT}!"},
            }
        }
    )
    assert "set vars.sh is missing; run it in the image oneapi:2024" in work.run("run", expect=3).out
    work.write("set vars.sh", "echo noise; export FROM_SCRIPT=yes$#")
    work.run("run", expect=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1000)))
    assert work.row()["error"] == "ImportError: yes0 yes0! 900"
