"""Runs the programs of tests/in_stack with the Python of a stack, which has torch."""

import json
import os
import re
import subprocess

import pytest

from tests.support.scripts import scripts
from tests.support.workspace import ROOT
from zeromatrix.base.log import Log
from zeromatrix.environment import cache
from zeromatrix.environment.recipe import find_site, make_recipe

pytestmark = [
    pytest.mark.real,
    pytest.mark.parametrize("stack", ["torch2.13", pytest.param("torch2.3", marks=pytest.mark.full)]),
]
FOLDER = ROOT / "tests/in_stack"
VARIABLES = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1", "DS_ACCELERATOR": "cpu"}


def output_of(work, stack, *words):
    scripts(work, {"mlp": {}}, stack)
    project = work.project
    task = project.tasks(project.sessions[0])[0]
    recipe = make_recipe(task, find_site(task), project.contents(), Log(), reuse=True)
    with cache.provide(recipe, Log(), lambda _: None) as environment:
        command = [environment.python, *words]
        done = subprocess.run(command, env=os.environ | VARIABLES, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_audit_through_torchs_engine(real, stack):
    cases = FOLDER / "audit_cases.py"
    errors = json.loads(output_of(real, stack, cases).splitlines()[-1])
    assert list(errors) == re.findall(r"^def (case_\w+)", cases.read_text(), re.MULTILINE)
    assert not any(errors.values()), "\n".join(errors.values())


def test_each_layout_of_zero_gives_the_tables_of_plain_torch(real, stack, tmp_path):
    assert output_of(real, stack, FOLDER / "zero_layouts.py", tmp_path / "meeting").count("agrees at stage") == 8
