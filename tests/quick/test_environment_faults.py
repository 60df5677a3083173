"""Where the environment and not the stack is at fault, it is mended, or the row is `error` and says how."""

import json
import subprocess

import pytest

from tests.support import machine
from tests.support.machine import environments, newest_versions
from tests.support.workspace import tool

IPEX = "intel-extension-for-pytorch"


@pytest.fixture
def intel(index):
    for name, versions in {IPEX: ("2.3.100", "2.8.0"), "setuptools": ("80.9", "82.0"), "deepspeed": ["0.15"]}.items():
        for version in versions:
            index.add(name, version)
    index.add("needs-ipex", "1.0", [f"{IPEX}==2.3.100"])


@pytest.mark.parametrize(
    ("install", "setuptools"),
    [
        ([f"{IPEX}==2.3.100"], "80.9"),
        (["needs-ipex"], "80.9"),
        ([f"{IPEX}==2.8.0"], "82.0"),
        ([f"{IPEX}==2.3.100", "setuptools==82.0"], "82.0"),
    ],
)
def test_an_older_ipex_gets_a_setuptools_with_pkg_resources(work, intel, install, setuptools):
    work.matrix({"one": [*install, "deepspeed"]})
    work.run("run", "--install-only")
    assert newest_versions()["setuptools"] == setuptools
    built = environments()
    work.run("run", "--install-only")
    assert environments() == built


def test_an_environment_that_was_built_without_it_is_built_again(work, intel):
    work.matrix({"one": [f"{IPEX}==2.3.100", "deepspeed"]})
    work.run("run", "--install-only")
    ((folder, record),) = environments()
    record["versions"]["setuptools"] = "82.0"
    (folder.parent / "ready.json").write_text(json.dumps(record))
    work.run("run", "--install-only")
    assert newest_versions()["setuptools"] == "80.9"


@pytest.mark.parametrize(
    ("code", "status", "words"),
    [
        ("import pkg_resources", "error", "add `setuptools<81` to `install`"),
        ("import ctypes; ctypes.CDLL('libmkl_sycl.so.4')", "error", "add its folder through `setup_script`"),
        ("raise ImportError('libx.so: undefined symbol: _ZN2at')", "failed", "ImportError: libx.so"),
        ("import sympy", "failed", "No module named 'sympy'"),
    ],
)
def test_who_is_blamed_for_an_import(work, index, code, status, words):
    index.add("torch", "1.0", code=code)
    work.matrix({"one": ["torch"]})
    work.run("run", expect=3 if status == "error" else 1)
    assert (work.row()["status"], work.row()["phase"]) == (status, "import") and words in work.row()["error"]


def build(library, source, *more):
    library.parent.mkdir(parents=True, exist_ok=True)
    command = [tool("c++"), "-x", "c", "-", "-shared", "-fPIC", "-o", library, *more]
    subprocess.run(command, input=source, text=True, check=True)


def test_a_library_that_hides_the_stacks_own_is_named(work, index, tmp_path):
    loading = "import ctypes, sys; ctypes.CDLL(sys.prefix + '/lib/libtorch.so'); raise ImportError('it loaded')"
    index.add("torch", "1.0", code=loading)
    work.matrix({"one": ["torch"]})
    work.run("run", "--install-only")
    own = environments()[0][0] / "lib"
    build(own / "libruntime.so", "void newer(void) {}")
    linked = [f"-L{own}", "-lruntime", "-Wl,--enable-new-dtags,-rpath,$ORIGIN"]
    build(own / "libtorch.so", "void newer(void); void use(void) { newer(); }", *linked)
    build(tmp_path / "toolkit/libruntime.so", "void older(void) {}")
    hidden = {"LD_LIBRARY_PATH": str(tmp_path / "toolkit")}
    work.run("run", expect=3, env=hidden)
    assert "toolkit/libruntime.so hides the stack's own libruntime.so" in work.row()["error"]
    work.matrix({"one": ["torch"]}, env={"LD_LIBRARY_PATH": None})
    work.run("run", expect=1, env=hidden)
    assert work.row()["error"] == "ImportError: it loaded"


def test_a_launchers_own_place_reaches_no_rank(work, index):
    names = ["PMI_RANK", "PMI_SIZE", "PMIX_RANK", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", "HLS_MODULE_ID"]
    names += ["OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_MCA_btl"]
    index.add("torch", "1.0", code=f"import os\nraise ImportError([name for name in {names} if name in os.environ])")
    work.matrix({"one": ["torch"]})
    work.run("run", expect=1, env=dict.fromkeys(names, "1"))
    assert work.row()["error"] == "ImportError: ['OMPI_MCA_btl']"


@pytest.mark.parametrize(("release", "code"), [("0.17.2", 0), ("0.17.3", 1), ("0.17.5", 1), ("0.17.6", 0)])
def test_doctor_names_the_releases_that_cant_start_on_gaudi(work, release, code):
    machine.add_gaudis([0])
    work.matrix({"one": [f"deepspeed=={release}"]}, "hpu")
    said = " ".join(each["text"] for each in work.run("doctor", "--json", expect=code).json)
    assert ("0.17.3, 0.17.4, 0.17.5" in said) == bool(code)
