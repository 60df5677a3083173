import ast
import re
import shlex
import sys

import pytest

from tests.support.workspace import ROOT
from zeromatrix import __version__
from zeromatrix.cli import COMMANDS


def test_both_fronts_list_the_same_sessions(work):
    work.matrix({"v2.1": {"install": "a", "default": True}, "v2.10": ["a"]}, stages=[2, 3])
    listed = work.run("list", "--json").json
    assert listed[0] == {"name": "cpu-zero2(v2.1)", "accelerator": "cpu", "stack": "v2.1", "stage": 2, "default": True}
    assert {each["session"] for each in work.nox("--list", "--json").json} == {
        each["name"] for each in listed if each["default"]
    }
    assert set(re.findall(r"^[*-] (cpu\S+)", work.nox("--list").out, re.M)) == {each["name"] for each in listed}
    assert [each["session"] for each in work.nox("--list", "--json", "-s", "cpu-zero3(v2.10)").json] == [
        "cpu-zero3(v2.10)"
    ]
    assert work.run("list", "cpu-zero3", "*(v2.1)").out.count("\n") == 4


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["run", "cpu-zer2"], "did you mean 'cpu-zero2'"),
        (["run", "--workload", "mpl"], "did you mean 'mlp'"),
        (["run", "--with", "deepspeed=1"], "did you mean 'deepspeed==1'"),
        (["run", "-j", "0"], "from 1 up"),
        (["--matrix", "gone.yaml", "list"], "zeromatrix init"),
        (["--results", "matrix.yaml", "report"], "is a file"),
        (["bisect", "cpu-*", "a", "1", "2"], "name one"),
    ],
)
def test_bad_usage_is_exit_2(work, words, cause):
    work.matrix({"one": ["torch"]})
    assert cause in work.run(*words, expect=2).err


def test_a_wrong_option_after_the_dashes_fails_the_nox_session(work):
    work.matrix({"one": ["torch"]})
    assert "a cell takes --workload" in work.nox("--", "--wokload", "mlp", expect=1).err


@pytest.mark.parametrize("command", COMMANDS)
def test_every_help_has_an_example_of_its_command(work, command):
    example = re.search(r"Example: (.*)", work.run(command, "--help").out)[1]
    assert command in shlex.split(example)


def test_version(work):
    assert work.run("--version").out == f"zeromatrix {__version__}\n"


def test_init_loses_nothing(work):
    work.write("noxfile.py", "# mine")
    assert "register(__file__)" in work.run("init").out
    assert (work.folder / "noxfile.py").read_text() == "# mine"
    assert "* cpu-zero3(torch2.13)" in work.run("list").out
    work.write("matrix.yaml", "# edited")
    work.run("init")
    assert (work.folder / "matrix.yaml").read_text() == "# edited"


IN_THE_STACK = sorted([*(ROOT / "probe").rglob("*.py"), *(ROOT / "zeromatrix/protocol").glob("*.py")])


@pytest.mark.parametrize("path", IN_THE_STACK, ids=lambda path: path.name)
def test_the_probe_is_python_3_9_and_imports_only_what_a_stack_has(path):
    tree = ast.parse(path.read_text(), feature_version=(3, 9))
    names = [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and not node.level]
    allowed = {*sys.stdlib_module_names, "torch", "deepspeed", "zeromatrix"}
    assert {name.partition(".")[0] for name in names} <= allowed
