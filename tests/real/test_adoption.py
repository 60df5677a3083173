"""Installed outside the checkout, as a user would."""

import csv
import json
import shutil
import subprocess
import sys

import pytest

from tests.support.scripts import CONFIG, STACKS
from tests.support.workspace import ROOT, commit
from zeromatrix.ci.github import GitHub

pytestmark = pytest.mark.real


def sh(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.full
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_init_and_nox_run_a_real_cell_in_an_empty_folder_and_in_one_with_a_training(tmp_path, origin):
    source, empty, programs = tmp_path / "source", tmp_path / "mon projé", tmp_path / "venv/bin"
    for name in ("zeromatrix", "probe"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    sh(tmp_path, sys.executable, "-m", "venv", programs.parent)
    if origin == "wheel":
        sh(tmp_path, programs / "pip", "wheel", "--no-deps", source)
        requirement = str(next(tmp_path.glob("zeromatrix-*.whl")))
    else:
        requirement = f"git+{source.as_uri()}@{commit(source)}"
    sh(tmp_path, programs / "pip", "install", "--no-compile", requirement)
    shutil.rmtree(source)
    assert not list(programs.parent.glob("lib/*/site-packages/probe"))

    empty.mkdir()
    sh(empty, programs / "zeromatrix", "init")
    sh(empty, programs / "nox", *(["-s", "cpu-zero2"] if origin == "wheel" else []))
    with (empty / "results/matrix.csv").open() as file:
        assert [row["status"] for row in csv.DictReader(file)] == [
            "passed",
            "skipped" if origin == "wheel" else "passed",
        ]
    sh(empty, programs / "zeromatrix", "ci", "--write")
    assert f"pip install {requirement}\n" in (empty / GitHub.path).read_text()

    team = tmp_path / "team"
    team.mkdir()
    shutil.copy(ROOT / "tests/scripts/loop.py", team / "train.py")
    (team / "ds.json").write_text(json.dumps({**CONFIG, "zero_optimization": {"stage": 2}}))
    (team / "requirements.txt").write_text("\n".join(STACKS["torch2.13"]))
    sh(team, programs / "zeromatrix", "init")
    assert "cpu-zero2(current) train: passed" in sh(team, programs / "zeromatrix", "run")

    sh(tmp_path, programs / "pip", "uninstall", "--yes", "zeromatrix")
    assert (
        f"pip install {requirement}"
        in subprocess.run([programs / "nox"], cwd=empty, capture_output=True, text=True).stderr
    )


@pytest.mark.full
def test_a_bare_nox_installs_its_dependencies_once_and_quietly(tmp_path):
    clone, programs = tmp_path / "clone", tmp_path / "venv/bin"
    for name in ("zeromatrix", "probe"):
        shutil.copytree(ROOT / name, clone / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "noxfile.py", "matrix.yaml"):
        shutil.copy(ROOT / name, clone)
    sh(tmp_path, sys.executable, "-m", "venv", programs.parent)
    sh(tmp_path, programs / "pip", "install", "nox")
    command = [programs / "nox", "-f", "clone/noxfile.py", "--list", "--json"]
    first, second = (subprocess.run(command, cwd=tmp_path, capture_output=True, text=True) for _ in range(2))
    assert "cpu-zero2(torch2.13)" in [each["session"] for each in json.loads(first.stdout)], first.stderr
    assert (len(first.stderr.splitlines()), second.stderr, second.stdout) == (1, "", first.stdout)
