"""Plays the generated workflow's commands, each job in a folder of its own."""

import csv
import os
import shutil
import subprocess

import pytest
import yaml

from tests.support.gitlab import Pipeline
from tests.support.workspace import ROOT, commit, git, shipped_stack
from zeromatrix.ci.github import GitHub

pytestmark = pytest.mark.real
VARYING = ("seconds", "run", "started", "compile_seconds", "step_seconds", "peak_memory_mb")


class Runner:
    def __init__(self, repository, folder):
        self.repository, self.folder = repository, folder
        self.jobs = yaml.safe_load((repository / GitHub.path).read_text())["jobs"]
        self.artifacts, self.installed, self.count = {}, None, 0

    def play(self, name, **variables):
        """Gives the job's folder, and the exit code and output of each command."""
        self.count += 1
        temp = self.folder / f"{name}{self.count}"
        checkout, steps = temp / "checkout", {}
        git(self.repository, "clone", "--quiet", ".", checkout)
        variables |= {
            "CI": "true",
            "RUNNER_TEMP": str(temp),
            "GITHUB_EVENT_NAME": "push",
            "GITHUB_OUTPUT": str(temp / "output"),
        }
        for step in self.jobs[name]["steps"]:
            action, settings = step.get("uses", ""), step.get("with")
            if "upload-artifact" in action:
                self.artifacts[settings["name"]] = checkout / settings["path"]
            elif "download-artifact" in action:
                for artifact in (path for key, path in self.artifacts.items() if key.startswith("results-")):
                    shutil.copytree(artifact, checkout / settings["path"], dirs_exist_ok=True)
            elif step.get("name") == "Install zeromatrix" and self.installed:
                (temp / "zeromatrix").symlink_to(self.installed)
            elif "run" in step:
                command = ["bash", "-eo", "pipefail", "-c", step["run"]]
                done = subprocess.run(
                    command, cwd=checkout, env={**os.environ, **variables}, capture_output=True, text=True
                )
                steps[step["name"]] = (done.returncode, done.stdout + done.stderr)
        self.installed = self.installed or temp / "zeromatrix"
        return temp, steps


def stable(rows):
    return [{name: value for name, value in row.items() if name not in VARYING} for row in rows]


@pytest.mark.full
def test_separate_jobs_give_the_matrix_of_one_run_and_a_lost_job_fails_the_merge(real, tmp_path):
    stack = shipped_stack("torch2.13")
    real.matrix({"one": stack, "two": {**stack, "stages": [1]}}, ci={"install": str(ROOT)})
    real.run("run")
    real.run("accept")
    real.run("ci", "--write")
    real.write(".gitignore", "results/*\n!results/baseline.csv\n")
    commit(real.folder)
    runner = Runner(real.folder, tmp_path)

    temp, steps = runner.play("plan")
    assert {code for code, _ in steps.values()} == {0}, steps
    sessions = dict(line.split("=", 1) for line in (temp / "output").read_text().splitlines())["sessions"]
    for job in ("cpu-one", "cpu-two"):
        assert runner.play(job)[1]["Run"][0] == 0
    temp, steps = runner.play("merge", SESSIONS=sessions)
    assert {code for code, _ in steps.values()} == {0}, steps
    with (temp / "checkout/results/matrix.csv").open() as file:
        assert stable(csv.DictReader(file)) == stable(real.csv())

    del runner.artifacts["results-cpu-two"]
    _, steps = runner.play("merge", SESSIONS=sessions)
    for code, output in (steps["Merge"], steps["Check against the baseline"]):
        assert code == 3 and "cpu-zero1(two)" in output and "missing" in output


@pytest.mark.full
def test_gitlabs_jobs_do_the_same(real, tmp_path):
    real.matrix({"one": shipped_stack("torch2.13")}, ci={"install": str(ROOT)})
    real.run("ci", "--write", "--gitlab")
    real.write(".gitignore", "results/*\n!results/baseline.csv\n")
    commit(real.folder)
    pipeline = Pipeline(real.folder, tmp_path, installing=True, CI_COMMIT_BRANCH="main")
    assert pipeline.play("plan")[0] == 0
    pipeline.installing = False
    code, out, checkout = pipeline.play("cpu-one")
    assert code == 0, out
    shutil.copytree(checkout / "results/runs", real.results / "runs")
    real.run("accept")
    commit(real.folder)

    code, out, checkout = pipeline.play("merge")
    assert code == 0, out
    assert len(list(checkout.glob("results/history/runs/*"))) == 1
    assert "cpu-zero2(one)" in (checkout / "results/junit.xml").read_text()
    assert pipeline.play("pages")[0] == 0

    del pipeline.artifacts["zeromatrix:cpu-one"]
    code, out, _ = pipeline.play("merge")
    assert code == 3 and "missing" in out
