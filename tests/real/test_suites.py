"""The unit and ops suites, on the real torch2.13 stack and a small repository of tests."""

import os
import re
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.workspace import commit, finish, git, shipped_stack, wait_for

pytestmark = pytest.mark.real
TESTS = {
    "a/test_basic.py": """
        import deepspeed, pytest
        def test_installed(): assert deepspeed.__version__ == "0.20.3"
        @pytest.mark.parametrize("value", ["<b>", "=1"])
        def test_values(value): assert value != "=1", "not a formula"
        def test_skipped(): pytest.skip("no device")
        """,
    "b/test_rough.py": """
        import ctypes, time, pytest
        def test_before(): pass
        def test_crash(): ctypes.string_at(0)
        def test_hang(): time.sleep(900)
        def test_exit(): pytest.exit("over the limit", returncode=1)
        def test_after(): pass
        """,
    "c/test_broken.py": "import not_installed",
}


@pytest.fixture
def source(real):
    for name, text in TESTS.items():
        real.write(f"source/tests/unit/{name}", text)
    real.write(
        "source/tests/conftest.py", "import os, sys\nsys.path.insert(0, os.path.dirname(os.path.dirname(__file__)))"
    )
    real.write("source/deepspeed/__init__.py", "__version__ = 'the checkout'")
    git(real.folder / "source", "tag", "v0.20.3", commit(real.folder / "source"))
    return real.folder / "source"


def run_unit(real, unit, expect, **top):
    real.matrix({"one": shipped_stack("torch2.13")}, unit=unit, **top)
    real.run("run", "cpu-unit", expect=expect)
    return {row["test"].rpartition("::")[2]: (row["status"], row["error"]) for row in real.csv("tests.csv")}


@pytest.mark.full
def test_a_crash_a_hang_and_a_dead_entry_are_named_and_stop_nothing(real, source):
    found = run_unit(
        real, {"source": "source", "paths": ["a/*", "b", "c", "gone.py", "a/test_basic.py::test_gone"], "timeout": 5}, 1
    )
    assert {name for name, (status, _) in found.items() if status == "passed"} == {
        "test_installed",
        "test_values[<b>]",
        "test_before",
        "test_after",
    }
    for name, status, words in (
        ("test_values[=1]", "failed", "not a formula"),
        ("test_skipped", "skipped", "no device"),
        ("test_crash", "failed", "SIGSEGV"),
        ("test_hang", "failed", "timed out after 5 s"),
        ("test_exit", "failed", "over the limit"),
        ("unit/c/test_broken.py", "failed", "not_installed"),
        ("gone.py", "error", "matches no test"),
        ("test_gone", "error", "matches no test"),
    ):
        assert found[name][0] == status and words in found[name][1], found
    assert not real.processes() and git(source, "status", "--short") == ""


@pytest.mark.full
def test_keywords_from_the_tag_of_the_installed_version(real, source):
    shutil.rmtree(source / "tests/unit/a")
    commit(source, "later than the tag")
    keywords = ["test_basic.py and not test_skipped", "test_rough.py and (test_before or test_after)"]
    known = [{"test": "a/test_basic.py::test_values[=*]", "error": "not a formula", "reason": "planted"}]
    found = run_unit(real, {"source": source.as_uri(), "keywords": keywords}, 0, known_failures=known)
    assert sorted(status for status, _ in found.values()) == ["passed"] * 4 + ["xfailed"]

    found = run_unit(real, {"source": source.as_uri(), "paths": "a", "keywords": ["test_installed", "TestGone"]}, 3)
    assert found == {"test_installed": ("passed", ""), "TestGone": ("error", "matches no test")}


@pytest.mark.full
def test_cpu_adam_is_built_and_a_killed_build_does_not_hang_the_next(real):
    # A compiler path of its own makes ninja build again, whatever the cache holds.
    real.matrix(
        {"one": shipped_stack("torch2.13")}, ops={"only": ["cpu_adam"], "timeout": 900}, env={"CXX": "${OWN_CXX}"}
    )
    compiler = real.folder.parent / "c++"
    compiler.write_text('#!/bin/sh\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    env = {"OWN_CXX": str(compiler)}
    running = real.start("run", "cpu-ops", env=env)
    wait_for(
        lambda: any(
            process.info["name"] == "cc1plus" and "cpu_adam" in str(process.info["cmdline"])
            for process in real.processes()
        )
    )
    os.killpg(running.pid, signal.SIGKILL)
    finish(running, -signal.SIGKILL)
    wait_for(lambda: not real.processes(), 30)
    real.nox("-s", "cpu-ops(one)", env=env)
    assert [(row["op"], row["status"]) for row in real.csv("ops.csv")] == [("cpu_adam", "built")]


def test_an_op_that_does_not_compile_gives_the_compilers_first_error(real):
    compiler = real.folder.parent / "c++"
    compiler.write_text(
        '#!/bin/sh\ncase "$*" in *" -c "*) echo "/src/a.cpp:7:1: error: planted"; '
        'echo "a.cpp:9:1: error: second"; exit 1;; esac\nexec c++ "$@"\n'
    )
    compiler.chmod(0o755)
    real.matrix({"one": shipped_stack("torch2.13")}, ops=["fused_adam", "cpu_adma"], env={"CXX": str(compiler)})
    real.run("run", "cpu-ops", expect=1)
    failed, unknown = real.csv("ops.csv")
    assert (failed["status"], failed["error"]) == ("failed", "a.cpp:7:1: error: planted")
    assert unknown["status"] == "error" and "did you mean 'cpu_adam'" in unknown["error"]


BREAK_AN_INCLUDE = """
import importlib.util, pathlib, shutil, sys
real = pathlib.Path(importlib.util.find_spec("deepspeed").origin).parent
copy = pathlib.Path(sys.argv[1])
shutil.copytree(real / "ops/csrc", copy / "deepspeed/ops/csrc")
(copy / "deepspeed/__init__.py").touch()
kernel = copy / "deepspeed/ops/csrc/adam/multi_tensor_adam.cu"
kernel.write_text(kernel.read_text().replace("type_shim.h", "type_shin.h"))
"""


def test_hipify_converts_the_real_sources_and_catches_a_broken_include(real):
    real.matrix({"one": shipped_stack("torch2.13")}, "rocm")
    assert "no rocm device" in real.run("run", "rocm-ops").out
    files = real.csv("hipify.csv")
    assert (sum(row["file"].endswith(".cu") for row in files), {row["status"] for row in files}) == (33, {"passed"})
    assert real.row("suites.csv", suite="ops")["status"] == "skipped"
    python = shlex.split(re.search(r"^\$ (.*launch\.py.*)", (real.runs()[0] / "log.txt").read_text(), re.M)[1])[0]
    assert not list(Path(python).parents[1].glob("lib/*/site-packages/deepspeed/**/*.hip"))

    subprocess.run([python, "-c", BREAK_AN_INCLUDE, real.folder / "broken"], check=True)
    real.matrix({"one": shipped_stack("torch2.13")}, "rocm", ops=[], env={"PYTHONPATH": str(real.folder / "broken")})
    real.run("run", "rocm-ops", expect=1, env={"CI": "true"})
    failed = real.row("hipify.csv", status="failed")
    assert (failed["file"], failed["error"]) == (
        "csrc/adam/multi_tensor_adam.cu",
        "include does not resolve: type_shin.h",
    )
