import shutil

import pytest
import yaml

from tests.support.gitlab import Pipeline, assert_valid
from tests.support.workspace import ROOT, commit
from zeromatrix.ci.gitlab import GitLab

INSTALL = {"install": "git+https://example.invalid/z.git@v1"}


def written(work):
    out = work.run("ci", "--write", "--gitlab").out
    assert_valid(work.folder / GitLab.path)
    return out, yaml.safe_load((work.folder / GitLab.path).read_text())


def test_the_example_is_valid_sets_nothing_global_and_keeps_forks_off_own_runners(work):
    shutil.copy(ROOT / "examples/deepspeed/matrix.yaml", work.folder)
    out, jobs = written(work)
    assert "include: .gitlab/zeromatrix.yml" in out and "config.toml" in out
    assert all(name.lstrip(".").startswith("zeromatrix") for name in jobs)
    gaudi = jobs["zeromatrix:hpu-gaudi1.18"]
    assert (gaudi["tags"], gaudi["rules"][0]["when"]) == (["intel", "gaudi2"], "never")
    assert "op_builder/hpu/**/*" in gaudi["rules"][-1]["changes"]
    assert jobs["zeromatrix:merge"]["artifacts"]["reports"] == {"junit": "results/junit.xml"}


def test_the_users_text_survives_and_their_own_file_is_kept(work):
    setup = ["echo 'a: b' # \"c\"", "- not a list"]
    work.matrix({"a.b": ["torch"]}, ci={**INSTALL, "setup": setup})
    assert written(work)[1]["zeromatrix:cpu-a.b"]["script"][1:3] == setup
    work.run("ci", "--gitlab", expect=2)
    (work.folder / GitLab.path).write_text("mine: {}")
    work.run("ci", "--write", "--gitlab", expect=2)


@pytest.fixture
def merge_request(work, index, tmp_path):
    """It changes the requirements of one of two stacks, to a torch that doesn't import."""
    for version in ("1.0", "2.0"):
        index.add("torch", version, code=f"raise ImportError('torch {version}')")
    work.write("my requirements.txt", "torch==1.0")
    own = {"install": "-r 'my requirements.txt'", "ci": {"paths": "one/**"}}
    work.matrix({"one": own, "two": {"install": "torch", "ci": {"runs_on": "mine"}}}, ci=INSTALL)
    written(work)
    base = commit(work.folder)
    work.write("my requirements.txt", "torch==2.0")
    commit(work.folder)
    ids = {"CI_MERGE_REQUEST_PROJECT_ID": "1", "CI_MERGE_REQUEST_SOURCE_PROJECT_ID": "2"}
    return Pipeline(work.folder, tmp_path, CI_MERGE_REQUEST_DIFF_BASE_SHA=base, **ids)


def test_a_forks_merge_request_runs_the_hosted_jobs_and_the_upgrade(merge_request):
    assert merge_request.play("plan")[0] == 0
    assert merge_request.play("cpu-two")[:2] == (0, "The plan leaves this job out.\n")
    code, out, _ = merge_request.play("cpu-one")
    assert code == 1 and "ImportError: torch 2.0" in out
    code, out, checkout = merge_request.play("upgrade:cpu-one")
    assert code == 1 and "torch 1.0" in out and (checkout / "results/upgrade.html").exists()
    code, out, checkout = merge_request.play("merge")
    assert code and "ImportError: torch 2.0" in (checkout / "results/junit.xml").read_text()
