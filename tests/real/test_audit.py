"""Runs the cases of tests/in_stack/audit_cases.py, all in one process of a stack that has torch."""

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

CASES = ROOT / "tests/in_stack/audit_cases.py"


@pytest.mark.real
@pytest.mark.parametrize("stack", ["torch2.13", pytest.param("torch2.3", marks=pytest.mark.full)])
def test_the_audit_through_the_plain_engine(real, stack):
    scripts(real, {"mlp": {}}, stack)
    project = real.project
    task = project.tasks(project.sessions[0])[0]
    recipe = make_recipe(task, find_site(task), project.contents(), Log(), reuse=True)
    with cache.provide(recipe, Log(), lambda _: None) as environment:
        variables = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        done = subprocess.run([environment.python, CASES], env=variables, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    errors = json.loads(done.stdout.splitlines()[-1])
    assert list(errors) == re.findall(r"^def (case_\w+)", CASES.read_text(), re.MULTILINE)
    assert not any(errors.values()), "\n".join(errors.values())
