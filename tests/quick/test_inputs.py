"""What puts a row out of date, beyond its settings."""

import shutil

import pytest
import yaml

from tests.support.stored import store
from tests.support.workspace import Workspace, commit
from zeromatrix.actions import run
from zeromatrix.cells.definition import Definitions
from zeromatrix.ci import jobs
from zeromatrix.ci.gitlab import GitLab
from zeromatrix.store.merge import merge
from zeromatrix.verdict.check import accept

CELL = "cpu-zero2(one)"
SECRET = "s3cr3t-0123456789-abcdef"


def result(work):
    return next(iter(merge(work.project).results.values()))


def stale(work):
    return result(work).row.error.removeprefix("out of date: ").removesuffix(" has changed since it last ran")


@pytest.mark.parametrize(
    "loading",
    [
        "sys.path.insert(0, 'lib'); import helper",
        "import runpy; runpy.run_path('lib/helper.py')",
        "import importlib.util as u; s = u.spec_from_file_location('h', 'lib/helper.py'); "
        "s.loader.exec_module(u.module_from_spec(s))",
    ],
    ids=["sys.path", "runpy", "by path"],
)
def test_what_the_probe_really_imported(work, index, loading):
    index.add("torch", "1.0", code=f"import sys\n{loading}\nraise ImportError('tiny')")
    work.matrix({"one": ["torch"]})
    work.write("lib/helper.py", "A = 1")
    work.write("lib/unused.py", "A = 1")
    work.run("run", expect=1)
    work.write("lib/unused.py", "A = 2")
    assert result(work).row.status == "failed" and not list(work.folder.rglob("lib/__pycache__"))
    work.write("lib/helper.py", "A = 2")
    assert stale(work) == "lib/helper.py"
    (work.folder / "lib/helper.py").unlink()
    assert stale(work) == "lib/helper.py"


def test_ci_paths_follow_the_imports_in_a_fresh_checkout(work, index):
    index.add("torch", "1.0", code="import sys\nsys.path.insert(0, 'lib')\nimport helper\nraise ImportError('tiny')")
    for name, text in {
        "lib/helper.py": "",
        "mine.py": "import beside",
        "beside.py": "",
        "data/a": "",
        "env.sh": "",
    }.items():
        work.write(name, text)
    workloads = {"mlp": {"module": "mine.py", "files": "data"}}
    work.matrix(
        {"one": ["torch"]}, workloads=workloads, setup_script="env.sh", ci={"paths": "other/**", "install": "."}
    )
    work.run("run", expect=1)
    store(work, CELL, inputs=result(work).inputs)
    accept(work.project)
    shutil.rmtree(work.results / "runs")
    work.run("ci", "--write", "--gitlab")
    paths = yaml.safe_load((work.folder / GitLab.path).read_text())["zeromatrix:cpu-one"]["rules"][-1]["changes"]
    assert {"lib/helper.py", "beside.py", "data/**/*", "env.sh"} <= set(paths)
    commit(work.folder)
    for name, expected in (("lib/helper.py", 1), ("lib/unused.py", 0)):
        work.write(name, "A = 2")
        commit(work.folder)
        assert len(jobs.changed_since(work.project, jobs.jobs(work.project), "HEAD^", [])) == expected


def test_files_that_git_ignores_count_where_they_exist(work, tmp_path):
    work.matrix({"one": ["torch"]}, workloads={"mlp": {"module": "mine.py", "files": ["data", "gone/*.txt"]}})
    for name, text in {"mine.py": "", ".gitignore": "*.bin", "data/README": "", "data/tokens.bin": "1"}.items():
        work.write(name, text)
    commit(work.folder)
    store(work, CELL)
    assert result(work).row.note == "`files` has gone/*.txt, which matches nothing"
    merge_job = Workspace(shutil.copytree(work.folder, tmp_path / "merge job", ignore=shutil.ignore_patterns("*.bin")))
    assert result(merge_job).row.status == "passed"
    work.write("data/tokens.bin", "2")
    assert stale(work) == "a git-ignored file under data"


def test_a_set_up_script_of_the_project_and_what_it_sources(work, index):
    index.add("torch", "1.0", code="import os\nraise ImportError(os.environ['FLAVOUR'])")
    work.write("env.sh", 'source "$(dirname "${BASH_SOURCE[0]}")/more.sh"')
    work.write("more.sh", "export FLAVOUR=$(echo sweet)")
    work.matrix({"one": ["torch"]}, setup_script="env.sh")
    work.run("run", expect=1)
    assert result(work).row.error == "ImportError: sweet"
    work.write("more.sh", "export FLAVOUR=sour")
    assert stale(work) == "more.sh"
    work.write("env.sh", "export FLAVOUR=sour")
    assert stale(work) == "its definition"


@pytest.mark.parametrize("name", ["TOKENIZER_PATH", "KEYWORDS_FILE", "PAD_TOKEN", "HF_TOKEN"])
def test_a_variable_whose_name_looks_like_a_secrets(work, name):
    work.matrix({"one": ["torch"]}, env={name: SECRET})
    store(work, CELL)
    assert result(work).row.status == "passed"
    assert not [path for path, data in work.stored_bytes().items() if b"s3cr3t" in data]
    work.matrix({"one": ["torch"]}, env={name: f"{SECRET}-other"})
    assert stale(work) in ("its definition", name)


@pytest.mark.parametrize(
    "stack",
    [{"install": "torch", "env": {"NAME": "${MODEL}"}}, ["lib @ git+https://example.invalid/lib.git@${MODEL}"]],
    ids=["env", "address"],
)
def test_the_value_behind_a_variable(work, monkeypatch, stack):
    def definition():
        project = work.project
        return Definitions(project).of(project.all_tasks()[0])

    work.matrix({"one": stack})
    monkeypatch.setenv("MODEL", "small-model")
    stored = store(work, CELL)
    monkeypatch.setenv("MODEL", "large-model")
    assert stale(work) == "${MODEL}" and definition() == stored.definition
    assert run.plan(work.project, work.project.select([CELL]), run.Options(resume=True))[0].tasks
    store(work, CELL, "failed")
    monkeypatch.setenv("MODEL", "small-model")
    assert result(work).row.run == stored.run
    monkeypatch.delenv("MODEL")
    assert result(work).row.status == "failed"


def test_a_merge_jobs_own_path_and_password_change_nothing(work, monkeypatch):
    stack = {"install": {"index": "own", "packages": "torch"}, "env": {"PATH": "/opt/tools:${PATH}"}}
    work.matrix({"one": stack}, indexes={"own": "https://me:${LOGIN}@example.invalid/"})
    monkeypatch.setenv("LOGIN", "first")
    store(work, CELL)
    monkeypatch.setenv("LOGIN", "second")
    monkeypatch.setenv("PATH", "/elsewhere", prepend=":")
    assert result(work).row.status == "passed"
