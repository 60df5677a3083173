"""zeromatrix's own dependencies: their floors, and the private parts that it uses."""

import os
import re
import subprocess
import sys
from importlib import metadata

import pytest
from nox.project import load_toml
from packaging.requirements import Requirement
from uv import find_uv_bin

from tests.support.workspace import ROOT
from zeromatrix.base import nox_internals
from zeromatrix.base.errors import CouldNotTell
from zeromatrix.environment import indexes
from zeromatrix.matrix import pip_internals

PROJECT = load_toml(ROOT / "pyproject.toml")
# Between them, they go through every library.
AT_THE_FLOORS = [
    *("test_commands", "test_init", "test_leases", "test_matrix_file", "test_merge", "test_nox_front"),
    *("test_requirement_files", "test_users_files", "test_ds_config", "test_host_settings", "test_pages"),
]


@pytest.mark.parametrize(("name", "use"), [("pip", r"pip\._internal"), ("nox", r"nox\._|\._runner|global_config")])
def test_private_parts_are_used_in_one_file_and_within_a_bound(name, use):
    sources = [ROOT / "noxfile.py", *(ROOT / "zeromatrix").rglob("*.py")]
    assert [path.stem for path in sources if re.search(use, path.read_text())] == [f"{name}_internals"]
    (wanted,) = [each for each in map(Requirement, PROJECT["project"]["dependencies"]) if each.name == name]
    assert metadata.version(name) in wanted.specifier and "9999" not in wanted.specifier


def test_a_pip_that_has_changed_is_named(monkeypatch):
    monkeypatch.delattr("pip._internal.req.req_file.get_line_parser")
    with pytest.raises(CouldNotTell, match=f"can't work with pip {metadata.version('pip')}"):
        pip_internals.parse_line("--pre")


def test_a_nox_that_has_changed_is_named():
    assert nox_internals.invocation() is None
    with pytest.raises(SystemExit, match=f"command line of nox {metadata.version('nox')}"):
        exec("ask()", {"__name__": "nox.tasks", "ask": nox_internals.invocation})


@pytest.mark.full
def test_it_works_with_the_oldest_release_of_each_dependency(tmp_path):
    python = tmp_path / "floors/bin/python"
    variables = {**os.environ, **indexes.user_options()[1]}
    install = [find_uv_bin(), "pip", "install", f"--python={python}"]
    for command in (
        [find_uv_bin(), "venv", f"--python={sys.executable}", tmp_path / "floors"],
        [*install, "--resolution=lowest-direct", "--editable", ROOT],
        [*install, *PROJECT["dependency-groups"]["test"]],
        [python, "-m", "pytest", "-k", "not browser", *(f"tests/quick/{name}.py" for name in AT_THE_FLOORS)],
    ):
        done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-4000:]
