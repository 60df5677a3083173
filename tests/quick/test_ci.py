import platform
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.generated import generated
from tests.support.index import source_tree
from tests.support.machine import newest_versions
from tests.support.workspace import ROOT, commit, tool
from zeromatrix.cells.project import Project
from zeromatrix.ci.github import GitHub
from zeromatrix.ci.jobs import jobs, touches
from zeromatrix.verdict import baseline

EXAMPLE = ROOT / "examples/deepspeed"


@pytest.mark.parametrize("path", generated(), ids=lambda path: str(path.relative_to(ROOT)))
def test_generated_files_are_current(path):
    assert path.read_text() == generated()[path], "run `nox -s generate`"


def actionlint(path, labels, tmp_path):
    config = tmp_path / "actionlint.yaml"
    config.write_text(yaml.safe_dump({"self-hosted-runner": {"labels": labels}}))
    done = subprocess.run([tool("actionlint"), "-config-file", config, path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("folder", [ROOT, EXAMPLE], ids=["own", "example"])
def test_the_workflows_pass_actionlint(folder, tmp_path):
    actionlint(folder / GitHub.path, ["intel", "xpu", "gaudi2", "amd", "rocm"], tmp_path)


def test_the_example_keeps_forks_off_self_hosted_runners_and_has_least_permissions():
    workflow = yaml.safe_load((EXAMPLE / GitHub.path).read_text())
    own_machines = [job for job in workflow["jobs"].values() if "self-hosted" in job["runs-on"]]
    assert [job["name"] for job in own_machines] == [
        "xpu-torch2.13",
        "xpu-ipex2.3",
        "xpu-ipex2.1",
        "hpu-gaudi1.18",
        "rocm-torch2.10",
    ]
    assert all("head.repo.full_name == github.repository" in job["if"] for job in own_machines)
    assert all(job["steps"][-1]["if"] == "always()" for job in own_machines)
    assert workflow["permissions"] == {"contents": "read"}
    assert [name for name, job in workflow["jobs"].items() if "permissions" in job] == ["publish"]


def test_the_job_matrix_needs_no_ci_keys(work):
    work.matrix({"one": ["torch"]}, stages=[2, 3])
    (job,) = work.run("ci").json["include"]
    assert (job["name"], job["sessions"], job["runs_on"], job["container"]) == (
        "cpu-one",
        ["cpu-zero2(one)", "cpu-zero3(one)"],
        ["ubuntu-latest"],
        None,
    )


def test_the_users_text_survives_in_the_workflow(work, tmp_path):
    setup = ["echo 'a: b' # \"c\"", "- not a list"]
    ci = {"install": "git+https://example.invalid/z.git@v1", "setup": setup, "image": "img:1", "options": "-e A='b: c'"}
    work.matrix(
        {"a.b": [{"index": "own", "packages": "torch"}], "a_b": ["torch"]},
        ci=ci,
        indexes={"own": "https://u:${TOKEN}@example.invalid/"},
    )
    work.run("ci", "--write", env={"TOKEN": "never-in-a-file"})
    text = (work.folder / GitHub.path).read_text()
    first, second = (job for job in yaml.safe_load(text)["jobs"].values() if "container" in job)
    assert (first["steps"][0]["run"].splitlines(), second["container"]["options"]) == (setup, ci["options"])
    assert "TOKEN: ${{ secrets.TOKEN }}" in text and "never-in-a-file" not in text
    assert "pip install git+https://example.invalid/z.git@v1" in text
    (work.folder / GitHub.path).write_text("name: my own")
    work.run("ci", "--write", expect=2)


@pytest.mark.parametrize(
    ("patterns", "path", "expected"),
    [
        (["a/*.py"], "a/b.py", True),
        (["a/*.py"], "a/b/c.py", False),
        (["a/**"], "a/b/c.py", True),
        (["**/c.py"], "c.py", True),
        (["a/**", "!a/docs/**"], "a/docs/x", False),
        (["a.py"], "axpy", False),
    ],
)
def test_path_filters(patterns, path, expected):
    assert touches(patterns, path) == expected


def test_a_pull_request_runs_the_jobs_whose_paths_it_touches(work):
    work.matrix(
        {
            "one": {"install": "a", "ci": {"paths": "one/**"}},
            "two": {"install": "a", "ci": {"paths": "two/**", "runs_on": "mine"}},
        }
    )
    commit(work.folder)

    def jobs(file, *options):
        with (work.folder / file).open("a") as edited:
            edited.write("# edited\n")
        commit(work.folder)
        return [job["stack"] for job in work.run("ci", "--changed-since", "HEAD^", *options).json["include"]]

    (work.folder / "two").mkdir()
    assert (jobs("two/x.py"), jobs("README"), jobs("matrix.yaml"), jobs("matrix.yaml", "--hosted-only")) == (
        ["two"],
        [],
        ["one", "two"],
        ["one"],
    )


def test_in_ci_the_checkout_is_swapped_in_under_the_stacks_own_name(work, index):
    index.add("setuptools", "80")
    index.add("deepspeed", "0.15")
    source_tree(work.folder, "deepspeed", "0.99")
    work.matrix({"one": ["deepspeed==0.15"]}, ci={"swap": ".[dev]"})
    for swap, version in (("", "0.15"), ("1", "0.99")):
        work.run("run", expect=1, env={"ZEROMATRIX_SWAP": swap})
        assert (work.row()["stack"], newest_versions()["deepspeed"]) == ("one", version)


def test_the_projects_own_baseline_has_every_row_that_its_workflow_checks():
    project = Project.load(ROOT / "matrix.yaml")
    sessions = project.select([name for job in jobs(project) for name in job.sessions])
    assert {task.key for session in sessions for task in project.tasks(session)} == set(baseline.accepted(project))


def test_the_cache_is_kept_apart_by_pythons_patch_release(tmp_path):
    steps = yaml.safe_load((ROOT / GitHub.path).read_text())["jobs"]["cpu-torch2_13"]["steps"]
    (naming,) = [step["run"] for step in steps if step.get("id") == "python"]
    variables = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "GITHUB_OUTPUT": str(tmp_path / "output")}
    subprocess.run(["bash", "-eo", "pipefail", "-c", naming], env=variables, check=True)
    assert (tmp_path / "output").read_text().startswith(f"versions={platform.python_version()}")
    assert any("steps.python.outputs.versions" in step.get("with", {}).get("key", "") for step in steps)
