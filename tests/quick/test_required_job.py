"""The last job of a workflow passes only if all that was planned has; and what a job's container is given."""

import json
import os
import subprocess

import pytest
import yaml

from tests.quick.test_ci import actionlint
from tests.quick.test_gitlab import INSTALL, written
from tests.support.gitlab import Pipeline
from tests.support.workspace import commit
from zeromatrix.ci.github import GitHub
from zeromatrix.ci.jobs import jobs

NOTHING = {"jobs": "[]", "upgrades": "[]", "sessions": ""}
EVERYTHING = {"jobs": '["cpu-a.b"]', "upgrades": '["cpu-a.b"]', "sessions": "cpu-zero2(a.b)"}
JOBS = ["plan", "cpu-a_b", "upgrade-cpu-a_b", "merge"]


@pytest.fixture
def filtered(work):
    work.write("requirements.txt", "torch==1.0")
    work.matrix({"a.b": {"install": "requirements.txt", "ci": {"paths": "src/**"}}}, ci=INSTALL)
    return work


def test_on_github_it_always_runs_and_fails_unless_each_planned_job_passed(filtered, tmp_path):
    filtered.run("ci", "--write")
    workflow = yaml.safe_load((filtered.folder / GitHub.path).read_text())
    last = workflow["jobs"]["verdict"]
    assert (list(workflow["on"]["pull_request"]), last["if"], last["needs"]) == (["types"], "always()", JOBS)

    def passes(plan, *results):
        needs = {job: {"result": result, "outputs": {}} for job, result in zip(JOBS, results, strict=True)}
        needs["plan"]["outputs"] = plan
        (step,) = last["steps"]
        variables = {**os.environ, **step["env"], "NEEDS": json.dumps(needs)}
        done = subprocess.run(["bash", "-ec", step["run"]], env=variables, capture_output=True, text=True)
        assert "Traceback" not in done.stderr
        return done.returncode == 0

    assert passes(NOTHING, "success", *["skipped"] * 3) and passes(EVERYTHING, *["success"] * 4)
    assert not passes({}, "failure", *["skipped"] * 3)
    for at in range(len(JOBS)):
        for result in ("failure", "cancelled", "skipped"):
            assert not passes(EVERYTHING, *["success"] * at, result, *["success"] * (3 - at))
    actionlint(filtered.folder / GitHub.path, [], tmp_path)


def test_on_gitlab_it_does_the_same(filtered, tmp_path):
    every = written(filtered)[1]
    on_any_merge_request = {"if": '$CI_PIPELINE_SOURCE == "merge_request_event"', "when": "always"}
    assert on_any_merge_request in every["zeromatrix:verdict"]["rules"]
    assert "changes" not in str([every[f"zeromatrix:{name}"]["rules"] for name in ("plan", "merge")])
    base = commit(filtered.folder)
    filtered.write("README.md", "")
    commit(filtered.folder)
    pipeline = Pipeline(filtered.folder, tmp_path, CI_MERGE_REQUEST_DIFF_BASE_SHA=base)
    assert pipeline.play("merge")[0] and pipeline.play("verdict")[0]  # as after a plan that failed
    (plan_code, _, _), (merge_code, _, merged) = pipeline.play("plan"), pipeline.play("merge")
    assert (plan_code, merge_code, pipeline.play("verdict")[0]) == (0, 0, 0)

    plan = merged / "results/plan.txt"
    plan.write_text(plan.read_text().replace("upgrades=[]", 'upgrades=["cpu-a.b"]'))
    assert pipeline.play("verdict")[:2] == (1, "The upgrade of cpu-a.b did not pass.\n")
    subprocess.run(["sh", "-ec", every["zeromatrix:upgrade:cpu-a.b"]["script"][-1]], cwd=merged, check=True)
    assert pipeline.play("verdict")[0] == 0


@pytest.mark.parametrize(
    ("accelerator", "own", "start", "end"),
    [
        ("cuda", None, "--gpus all", "--shm-size 16g"),
        ("cuda", "-e A=1", "--gpus all", "--shm-size 16g -e A=1"),
        ("cuda", "--gpus 2 --ipc=host", "--gpus 2", "--gpus 2 --ipc=host"),
        ("rocm", None, "--device /dev/kfd --device /dev/dri", "--shm-size 16g"),
        ("xpu", None, "--device /dev/dri", "--shm-size 16g"),
        ("hpu", None, "--runtime habana", "--shm-size 16g"),
    ],
)
def test_a_container_gets_its_devices_and_shared_memory(work, accelerator, own, start, end):
    work.matrix({"one": {"install": "torch", "image": "an:image", "ci": {"options": own} if own else {}}}, accelerator)
    options = jobs(work.project)[0].container["options"]
    assert options.startswith(start) and options.endswith(end)
