"""Plays a generated GitLab file's jobs, each in a clone of its own, with the artifacts of the jobs that it needs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from tests.support.workspace import git
from zeromatrix.ci.gitlab import GitLab


def assert_valid(path):
    """By the schema that GitLab publishes, of which check-jsonschema has a copy."""
    command = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", "vendor.gitlab-ci", path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


class Pipeline:
    """Without `installing`, a job gets the zeromatrix of the tests in place of the one that it would install."""

    def __init__(self, repository, folder, installing=False, **variables):
        self.repository, self.folder, self.installing = repository, folder, installing
        self.jobs = yaml.safe_load((repository / GitLab.path).read_text())
        self.variables = {"CI": "true", "CI_DEFAULT_BRANCH": "main", **variables}
        self.artifacts, self.count = {}, 0

    def play(self, name):
        """Gives the exit code, the output and the job's checkout."""
        self.count += 1
        job, checkout = self.jobs[f"zeromatrix:{name}"], self.folder / f"job{self.count}"
        git(self.repository, "clone", "--quiet", ".", checkout)
        for need in job["needs"]:
            for source, path in self.artifacts.get(need if isinstance(need, str) else need["job"], []):
                (checkout / path).parent.mkdir(parents=True, exist_ok=True)
                copy = shutil.copy if path.suffix else lambda *both: shutil.copytree(*both, dirs_exist_ok=True)
                copy(source / path, checkout / path)
        script = job["script"]
        if not self.installing:
            script = [line for line in script if "-m venv" not in line and "-m pip install" not in line]
            program = Path(f"{checkout}.tmp/zeromatrix/bin/zeromatrix")
            program.parent.mkdir(parents=True)
            program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m zeromatrix "$@"\n')
            program.chmod(0o755)
        variables = {
            **self.jobs[job["extends"]].get("variables", {}),
            **self.variables,
            "CI_PROJECT_DIR": str(checkout),
        }
        done = subprocess.run(
            ["sh", "-ec", "\n".join(script)], cwd=checkout, env=os.environ | variables, capture_output=True, text=True
        )
        kept = [path for pattern in job.get("artifacts", {}).get("paths", []) for path in checkout.glob(pattern)]
        self.artifacts[f"zeromatrix:{name}"] = [(checkout, path.relative_to(checkout)) for path in kept]
        return done.returncode, done.stdout + done.stderr, checkout
