"""Follows docs/tutorial.md with its own files and commands, and compares their output with what the README quotes."""

import os
import subprocess
import sys

import pytest
import yaml

from tests.support.manual import blocks, is_quoted_from, quoted_output
from tests.support.workspace import ROOT
from zeromatrix.ci.github import GitHub

pytestmark = [pytest.mark.real, pytest.mark.full]
FILES = {"python": "train.py", "json": "ds.json", "text": "requirements.txt", "yaml": "matrix.yaml"}


def test_it_leads_from_an_empty_folder_to_a_gated_pull_request(real, tmp_path):
    program = tmp_path / "bin/zeromatrix"
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m zeromatrix "$@"\n')
    program.chmod(0o755)
    variables = {**os.environ, "PATH": f"{program.parent}:{os.environ['PATH']}"}
    said, pins, safe = {}, real.results / "upgrade-requirements.txt", set()
    for block in blocks(ROOT / "docs/tutorial.md", "sh", *FILES):
        if block.info in FILES:
            real.write(FILES[block.info], block.content)
        for line in block.content.splitlines() if block.info == "sh" else ():
            done = subprocess.run(line, shell=True, cwd=real.folder, env=variables, capture_output=True, text=True)
            assert done.returncode == line.endswith("# exits 1"), line + done.stdout + done.stderr
            said[line.removesuffix("  # exits 1")] = done.stdout
            safe.update(pins.read_text().split() if pins.exists() else ())  # a later `upgrade` replaces the file
    assert any("0.17.5" in output.splitlines() for output in said.values())
    assert "deepspeed==0.17.5" in safe
    jobs = yaml.safe_load((real.folder / GitHub.path).read_text())["jobs"]
    assert "upgrade cpu-current" in [job.get("name") for job in jobs.values()]
    quoted = quoted_output(ROOT / "README.md")
    stale = [
        f"$ {command}\n{said[command]}" for command in quoted if not is_quoted_from(quoted[command], said[command])
    ]
    assert quoted and not stale, "README.md quotes other output than this:\n" + "\n".join(stale)
