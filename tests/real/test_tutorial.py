"""Follows docs/tutorial.md, with its own files and commands."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from markdown_it import MarkdownIt

from tests.support.workspace import ROOT
from zeromatrix.ci.github import GitHub

pytestmark = [pytest.mark.real, pytest.mark.full]
FILES = {"python": "train.py", "json": "ds.json", "text": "requirements.txt"}


def test_it_leads_from_an_empty_folder_to_a_gated_pull_request(real, tmp_path):
    program = tmp_path / "bin/zeromatrix"
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m zeromatrix "$@"\n')
    program.chmod(0o755)
    variables = {**os.environ, "PATH": f"{program.parent}:{os.environ['PATH']}"}
    said = ""
    for block in MarkdownIt().parse(Path(ROOT, "docs/tutorial.md").read_text()):
        if block.info in FILES:
            real.write(FILES[block.info], block.content)
        for line in block.content.splitlines() if block.info == "sh" else ():
            done = subprocess.run(line, shell=True, cwd=real.folder, env=variables, capture_output=True, text=True)
            assert done.returncode == line.endswith("# exits 1"), line + done.stdout + done.stderr
            said += done.stdout
    assert "cpu-zero2(current) train: passed" in said and "\n0.17.5\n" in said
    assert "deepspeed 0.17.6 is the first bad release" in said
    assert "deepspeed==0.17.5" in (real.results / "upgrade-requirements.txt").read_text()
    jobs = yaml.safe_load((real.folder / GitHub.path).read_text())["jobs"]
    assert "upgrade cpu-current" in [job.get("name") for job in jobs.values()]
