import subprocess

import pytest
import yaml

from tests.generated import generated
from tests.support.index import source_tree
from tests.support.machine import newest_versions
from tests.support.workspace import ROOT, commit, tool
from zeromatrix.ci.jobs import touches
from zeromatrix.ci.workflow import PATH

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
    actionlint(folder / PATH, ["intel", "xpu", "gaudi2", "amd", "rocm"], tmp_path)


def test_the_example_keeps_forks_off_self_hosted_runners_and_has_least_permissions():
    workflow = yaml.safe_load((EXAMPLE / PATH).read_text())
    own_machines = [job for job in workflow["jobs"].values() if "self-hosted" in job["runs-on"]]
    assert [job["name"] for job in own_machines] == ["xpu-ipex2.3", "xpu-ipex2.1", "hpu-gaudi1.18", "rocm-torch2.10"]
    assert all("head.repo.full_name == github.repository" in job["if"] for job in own_machines)
    assert all(job["steps"][-1]["if"] == "always()" for job in own_machines)
    assert workflow["permissions"] == {"contents": "read"}
    assert [name for name, job in workflow["jobs"].items() if "permissions" in job] == ["publish"]
    assert "op_builder/hpu/**" in workflow["on"]["pull_request"]["paths"]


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
    text = (work.folder / PATH).read_text()
    first, second = (job for job in yaml.safe_load(text)["jobs"].values() if "container" in job)
    assert (first["steps"][0]["run"].splitlines(), second["container"]["options"]) == (setup, ci["options"])
    assert "TOKEN: ${{ secrets.TOKEN }}" in text and "never-in-a-file" not in text
    assert "pip install git+https://example.invalid/z.git@v1" in text
    (work.folder / PATH).write_text("name: my own")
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
